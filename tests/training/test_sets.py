"""Sets of labels from files to answers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from fastapi.testclient import TestClient
from sklearn.metrics import average_precision_score, f1_score, ndcg_score

import hierloss
from hierloss import Classifier, LabelGraph
from hierloss._cli import main
from hierloss._data.corpus import read_corpus
from hierloss._settings import TextData
from hierloss.encoders._spelling import code_points
from hierloss.io import read_graph, read_hierarchy
from hierloss.serving import create_app
from hierloss.training import HierarchicalModule
from tests.toy import WORDS, toy_features, toy_rows

EDGES = [("all", x) for x in ("Animal", "Plant", "Garden")] + [("Animal", x) for x in ("Hen", "Owl", "Dog")]
EDGES += [("Plant", x) for x in ("Fir", "Oak", "Rose")] + [("Garden", "Hen"), ("Garden", "Rose")]
GRAPH = LabelGraph.from_edges(EDGES)
PREFIXES = "@prefix s: <http://www.w3.org/2004/02/skos/core#> .\n"
PREFIXES += "@prefix r: <http://www.w3.org/2000/01/rdf-schema#> .\n"


def paired(rows, seed=0, make=toy_rows):
    """Each row is the sum of two of the toy task's."""
    a, b = (make(rows, 2 * seed + at) for at in (0, 1))
    a, b = (x.assign(label=x.label.str.extract(r"> (\w+)[^>]*$")[0]) for x in (a, b))
    if make is toy_rows:
        a.text += " "
    return (a + b).assign(label=a.label + "|" + b.label)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_encoder):
    folder = tmp_path_factory.mktemp("sets")
    pd.DataFrame(EDGES).to_csv(folder / "graph.tsv", sep="\t", header=False, index=False)
    for seed, split in enumerate(("train", "val", "test")):
        paired(500, seed).to_csv(folder / f"{split}.csv", index=False)
    files = [f"data.{split}={folder / split}.csv" for split in ("train", "val", "test")]
    recipe = [
        f"encoder.name={tiny_encoder}",
        "encoder.spelling=16",
        "trainer.max_epochs=4",
        "data.batch_size=32",
    ]
    command = [*files, f"data.taxonomy={folder / 'graph.tsv'}", "data.label_sep=|", "method.lr=3e-2", *recipe]
    assert main(["train", *command, f"output_dir={folder / 'run'}"]) == 0
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return Classifier.load(folder / "run/model")


def test_answers_list_the_most_specific_nodes_above_a_half(model):
    texts = [*paired(100, 5).text, "dog bark bone rose thorn petal", ""]
    p, found = model.probabilities(texts), model.predict(texts)
    assert model.tree == GRAPH and list(found) == ["prediction", "confidence", "review"]
    assert (p[:, 0] == 1).all() and np.isnan(p[-1, 1:]).all()
    assert all((p[:-1, parent] >= p[:-1, child]).all() for parent, child in GRAPH.edges.tolist())
    for row, (names, confidences, review) in enumerate(found.to_numpy()):
        above = {name for name, x in zip(GRAPH.names, p[row], strict=True) if x > 0.5} - {"all"}
        assert set(names.split("|")) - {""} == above - {parent for parent, child in EDGES if child in above}
        assert review == (not above)
        if names:
            stated = list(map(float, confidences.split("|")))
            assert stated == pytest.approx(list(p[row, GRAPH.encode(names.split("|")).numpy()]), abs=1e-4)
    assert set(found.prediction.iloc[-2].split("|")) == {"Dog", "Rose"}
    assert model.predict([]).dtypes.equals(found.dtypes)


def test_the_commands_and_the_server_agree_with_python(cli, folder, model, tmp_path):
    rows, saved = paired(500, 2), json.loads((folder / "run/metrics.json").read_text())
    scores = json.loads(cli("evaluate", folder / "run/model", folder / "test.csv", "--json"))
    assert scores == pytest.approx({key: saved[f"test/{key}"] for key in scores}, abs=1e-4)
    p, truth = model.probabilities(rows)[:, 1:], GRAPH.encode_sets(rows.label.str.split("|")).numpy()
    assert (
        scores["micro_f1"] == pytest.approx(f1_score(truth, p > 0.5, average="micro"))
        and scores["micro_f1"] > 0.85
    )
    assert scores["micro_auprc"] == pytest.approx(average_precision_score(truth, p, average="micro"))
    assert "set distance" in cli("evaluate", folder / "run/model", folder / "test.csv")

    cli(
        "predict",
        folder / "run/model",
        folder / "test.csv",
        "-o",
        tmp_path / "out.csv",
        "--precision",
        "0.95",
    )
    expected = model.predict(rows, precision=0.95)
    assert list(pd.read_csv(tmp_path / "out.csv", keep_default_na=False).prediction) == list(
        expected.prediction
    )
    reply = TestClient(create_app(folder / "run/model")).post(
        "/predict", json={"texts": list(rows.text[:3]), "precision": 0.95}
    )
    assert [row["prediction"] for row in reply.json()["answers"]] == list(expected.prediction[:3])

    module = HierarchicalModule.load_from_checkpoint(folder / "run/checkpoints/last.ckpt").eval()
    assert GRAPH.decode_sets(module(module.encoder.prepare(["owl night hoot owl"]))) == [["Owl"]]


def test_a_precision_is_kept_and_an_audit_renews_it(cli, folder, model, tmp_path):
    new = paired(2000, 7)
    assert (
        model.evaluate(new)["listed_correctness"]
        < 0.965
        < model.evaluate(new, precision=0.97)["listed_correctness"]
    )
    paired(300, 8).assign(label="Dog").to_csv(tmp_path / "audit.csv", index=False)
    cli("calibrate", folder / "run/model", tmp_path / "audit.csv", "-o", tmp_path / "model")
    with pytest.raises(ValueError, match="cannot be promised"):
        Classifier.load(tmp_path / "model").predict(new, precision=0.97)


def test_top_k_ranks_the_labels_themselves_and_the_figures_agree(model):
    rows = paired(200, 6)
    top = model.predict(rows, top_k=99).filter(regex=r"top\d+$")
    assert {*top.to_numpy().flat} == {"Hen", "Owl", "Dog", "Fir", "Oak", "Rose"} and top.shape[1] == 6
    truth = np.array(
        [[name in cell for name in row] for cell, row in zip(rows.label, top.to_numpy(), strict=True)]
    )
    figures = model.evaluate(rows)
    assert figures["top1_accuracy"] == pytest.approx(truth[:, 0].mean()) and figures["top1_accuracy"] > 0.9
    assert figures["ndcg_at_5"] == pytest.approx(ndcg_score(truth, np.tile(-np.arange(6), (200, 1)), k=5))
    assert figures["recall_at_5"] == pytest.approx((truth[:, :5].sum(1) / truth.sum(1)).mean())


def test_rows_are_flagged_with_a_reason(model):
    letters = ["".join(row) for row in np.random.default_rng(0).choice(list("qwxzjvy "), (100, 20))]
    assert (model.predict(letters, reason=True).reason == "unfamiliar").mean() > 0.95
    found = model.predict(["dog bark rose thorn", "N/A", ""], reason=True, non_answers=["n/a"], top_k=1)
    assert list(found.reason) == ["model", "non answer", "no text"] and found.top1[2] == ""


def test_a_review_comes_back_as_training_rows_and_as_an_audit(cli, folder, model, tmp_path):
    month = paired(400, 9)
    month.drop(columns="label").to_csv(tmp_path / "new.csv", index=False)
    book = tmp_path / "review.xlsx"
    cli("review", folder / "run/model", tmp_path / "new.csv", "-o", book, "--examples", folder / "train.csv")
    sheet = pd.read_excel(book, dtype=str)
    sheet["final code"] = sheet.text.map(dict(month.to_numpy()))
    assert np.mean([a in b for a, b in zip(sheet["suggestion 1"], sheet["final code"], strict=True)]) > 0.85
    assert sheet["similar row 1"].str.contains("; ").any()
    sheet.to_excel(book, index=False)
    with pytest.warns(UserWarning, match="audit sample|review workbook|repeat"):
        assert model.calibrate(book).evaluate(month)["micro_f1"] > 0.85
    corpus = read_corpus(TextData(train=book, taxonomy=GRAPH, label_sep="|", label_names=False), "text")
    given = corpus.source.splits
    assert len(given["train"].keys) + len(given["picked"].keys) == len(sheet)


def test_check_finds_unknown_members_and_ranks_wrong_ones_first(cli, folder, tmp_path):
    rows = paired(500)
    wrong = rows.index[~rows.text.str.contains("fir|needle|cone") & ~rows.label.str.contains("Fir")][:10]
    rows.loc[wrong, "label"] += "|Fir"
    rows.loc[499, "label"] += "|Cow"
    rows.to_csv(file := tmp_path / "rows.csv", index=False)
    assert "'Cow'" in cli("check", file, "--taxonomy", folder / "graph.tsv", "--label-sep", "|")
    options = {"encoder": "spelling", "encoder_options": {"spelling": 16}, "method_options": {"lr": 3e-2}}
    found = hierloss.check(rows, taxonomy=GRAPH, label_sep="|", max_epochs=10, batch_size=32, **options)
    assert (found.line[:10] - 1).isin(wrong).sum() >= 6 and found.problem.iloc[-1] == "unknown label"


@pytest.mark.parametrize("kind", ["texts", "features"])
def test_an_exported_graph_gives_the_same_answers(model, tmp_path, kind):
    import onnxruntime

    if kind == "texts":
        rows = list(paired(30, 4).text)
        tokens = model.encoder.text.tokenizer(
            rows, padding=True, return_token_type_ids=False, return_tensors="np"
        )
        inputs = {**tokens, "characters": code_points(rows).numpy()}
    else:
        model = hierloss.fit(
            paired(200, 0, toy_features), taxonomy=GRAPH, label_sep="|", encoder="mlp", max_epochs=9
        )
        rows = paired(30, 1, toy_features)[WORDS].to_numpy("f4") + np.random.default_rng(0).normal(
            size=(30, 18)
        ).astype("f4")
        rows[::3, ::4] = np.nan
        inputs = {"features": rows}
    model.export(tmp_path / "model.onnx", top_k=2)
    listed, p, top, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    expected = model.predict(rows, top_k=2)
    assert p == pytest.approx(model.probabilities(rows), abs=1e-4) and GRAPH.decode(top[:, 0]) == list(
        expected.top1
    )
    assert [set(GRAPH.decode(row.nonzero()[0])) for row in listed] == [
        set(x.split("|")) - {""} for x in expected.prediction
    ]


def test_a_run_starts_from_a_model_of_an_earlier_graph(folder, model, capsys):
    graph, test = LabelGraph.from_edges([*EDGES, ("Animal", "Cow")]), paired(200, 6)
    options = {"taxonomy": graph, "start_from": folder / "run/model", "max_epochs": 1}
    still = {"method_options": {"lr": 0}, "encoder_options": {"lr": 0}}
    new = hierloss.fit(paired(300, 5), test=test, label_sep="|", **options, **still)
    assert "9 nodes stayed, 1 added" in capsys.readouterr().out
    assert new.metrics["test_earlier/set_distance"] == pytest.approx(model.evaluate(test)["set_distance"])
    kept = graph.encode(GRAPH.names[1:]) - 1
    assert new.method.head.weight[kept].equal(model.method.head.weight)
    with pytest.raises(ValueError, match=r"data\.label_sep=\|; set the same"):
        hierloss.fit(toy_rows(100), start_from=folder / "run/model")


def test_compare_has_methods_for_sets(cli, tmp_path):
    paired(300, 0, toy_features).to_csv(file := tmp_path / "rows.csv", index=False)
    settings = ["data=features", f"data.train={file}", "data.label_sep=|", "trainer.max_epochs=10", "seeds=1"]
    cli("compare", *settings, f"output_dir={tmp_path}")
    table = pd.read_csv(tmp_path / "comparison.csv")
    assert set(table.method) == {"cascade", "ova_cascade", "plug_in"} and table.micro_f1.min() > 0.75


def test_what_cannot_apply_to_sets_says_why(cli, folder, tmp_path):
    saved, rows = folder / "run/model", folder / "test.csv"
    flags = ("--min-level 2", "--leaves-only", "--within label", f"--summary {tmp_path / 'a.html'}")
    settings = (
        "method.weight=balanced",
        "method.margin=2",
        "data.partial_labels=true",
        "data.nest_codes=true",
    )
    train = ["train", f"data.train={rows}", "data.label_sep=|", f"output_dir={tmp_path}"]
    for command in (
        *(["predict", saved, rows, "-o", tmp_path / "a.csv", *x.split()] for x in flags),
        *([*train, x] for x in settings),
    ):
        assert "does not apply to sets of labels, as " in cli(*command, fails=True)
    assert "for sets of labels use cascade" in cli(*train, "method=softmax", fails=True)
    with pytest.raises(ValueError, match=r"data\.graph=true"):
        hierloss.fit(rows, taxonomy=folder / "graph.tsv")
    assert not list(tmp_path.iterdir())


def test_features_may_be_missing(tmp_path):
    train, test = (paired(400, seed, toy_features) for seed in (0, 1))
    for table, name in ((train, "train"), (test, "test")):
        table[WORDS] = table[WORDS].mask(np.random.default_rng(0).random((400, len(WORDS))) < 0.1)
        table.assign(never=np.nan).to_csv(tmp_path / f"{name}.csv", index=False)
    model = hierloss.fit(tmp_path / "train.csv", taxonomy=GRAPH, label_sep="|", encoder="mlp", max_epochs=20)
    model.save(tmp_path / "model")
    scores = Classifier.load(tmp_path / "model").evaluate(tmp_path / "test.csv")
    assert scores == model.evaluate(test.assign(never=np.nan)) and scores["micro_f1"] > 0.8
    assert model.decider.approximate and len(model.trained_on) > 340  # all but the test rows


@pytest.mark.parametrize(("encoder", "make"), [("linear", toy_features), ("spelling", toy_rows)])
def test_a_short_run_already_answers(encoder, make):
    options = {"encoder_options": {"spelling": 32}, "batch_size": 64} if encoder == "spelling" else {}
    model = hierloss.fit(
        paired(500, 0, make), taxonomy=GRAPH, label_sep="|", encoder=encoder, max_epochs=10, **options
    )
    assert model.evaluate(paired(300, 1, make))["micro_f1"] > 0.88


@pytest.mark.parametrize("mark", ";,|")
def test_any_mark_can_be_typed(cli, mark):
    assert (
        yaml.safe_load(cli("train", "data=text", f"data.label_sep={mark}", "--cfg", "job", "--resolve"))[
            "data"
        ]["label_sep"]
        == mark
    )


def sets_of(cells, **options):
    rows = pd.DataFrame({"text": [f"text {at}" for at in range(len(cells))], "label": cells})
    corpus = read_corpus(TextData(train=rows, val=rows, test=rows, label_names=False, **options), "text")
    return [corpus.tree.decode(x[x > 0]) for x in corpus.truth(corpus.splits["test"].target)]


def test_cells_as_people_write_them():
    cells = [
        "Hen; Oak",
        " oak ;HEN;",
        ["Hen", "Oak"],
        '["Oak", "Hen"]',
        "Garden > Hen;Plant;Oak;Oak",
        "['Hen', 'Oak']",
        "[]",
    ]
    assert sets_of(cells, taxonomy=GRAPH, label_sep=";") == [["Hen", "Oak"]] * 6 + [[]]
    assert sets_of(['["Garden", "Hen"]', "Plant"], taxonomy=GRAPH, graph=True) == [
        ["Hen"],
        ["Plant"],
    ]  # a path
    assert sets_of(["A > x|B > x", "A"], label_sep="|") == [["A > x", "B > x"], ["A"]]
    with pytest.raises(ValueError, match=r"(?s)line 2: the label 'Hem'.*line 3: the label is empty"):
        sets_of(["Oak", "Oak|Hem", ""], taxonomy=GRAPH, label_sep="|")
    assert len(sets_of(["Oak", "Oak|Hem", "", "Dog"], taxonomy=GRAPH, label_sep="|", skip_invalid=True)) == 2


@pytest.mark.parametrize(
    "text",
    [
        "parent,child\n" + "".join(f"{a},{b}\n" for a, b in EDGES),
        "format-version: 1.2\n[Term]\nid: all\nname: all\n"
        + "".join(
            f"[Term]\nid: {v}\nname: {v}\n" + "".join(f"is_a: {a}\n" for a, b in EDGES if b == v)
            for v in GRAPH.names[1:]
        ),
        PREFIXES + "".join(f"<{b}> s:broader <{a}> .\n" for a, b in EDGES),
        PREFIXES + "".join(f"<{b}> r:subClassOf <{a}> .\n" for a, b in EDGES),
    ],
    ids=["edges", "obo", "skos", "owl"],
)
def test_a_graph_in_each_format(tmp_path, text):
    (file := tmp_path / "graph").write_text(text)
    assert read_graph(file) == GRAPH
    with pytest.raises(ValueError, match="several parents"):
        read_hierarchy(file)


def test_a_cycle_in_a_file_is_named(tmp_path):
    (file := tmp_path / "graph.csv").write_text(
        "parent,child\n" + "".join(f"{a},{b}\n" for a, b in [*EDGES, ("Rose", "Plant")])
    )
    with pytest.raises(ValueError, match=r"graph\.csv: these nodes form a cycle: 'Rose' → 'Plant' → 'Rose'"):
        read_graph(file)


@pytest.mark.parametrize("name", ["texts", "features"])
def test_a_saved_model_of_format_2_gives_the_answers_that_it_gave(tmp_path, name):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format_2/sets.zip", tmp_path)
    rows = pd.read_csv(tmp_path / "answers.csv").fillna({name: ""})
    model = Classifier.load(tmp_path / name)
    with pytest.raises(ValueError, match="earlier release"):
        model.predict(rows, precision=0.8)
    saved = Path(__file__).parents[1] / "released/format_2/sets_without_precision.csv"
    rows, found = pd.read_csv(saved, dtype=str, keep_default_na=False), model.predict(rows)
    assert list(found.confidence) == list(rows[f"{name}_confidence"])
    assert list(found.prediction) == list(rows[name])
