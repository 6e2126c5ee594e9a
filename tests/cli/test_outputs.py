"""Every command and call that writes, against what it must not replace; and who may read what it wrote."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

import hierloss
from hierloss import Classifier
from hierloss._tables.output import Origin
from tests.office.test_review import fill
from tests.toy import office_rows

TRAIN = "data.train=rows.csv data.taxonomy=codes.csv encoder=spelling encoder.spelling=8 trainer.max_epochs=1"
TRAIN += " data.folds=0"
# Each writer of a file: its suffix, its inputs, whether it replaces its own kind, and a command or a call.
FILES = {
    "predict": (".csv", ["new.csv"], True, "predict model new.csv -o {}"),
    "predict xlsx": (
        ".xlsx",
        ["new.csv"],
        True,
        "predict model new.csv --top-k 2 --reason --prefix m_ -o {}",
    ),
    "summary": (".html", ["new.csv"], True, "predict model new.csv -o own.csv --summary {}"),
    "check": (".csv", ["rows.csv", "codes.csv"], True, "check rows.csv --taxonomy codes.csv -o {}"),
    "review": (".xlsx", ["new.csv", "rows.csv"], False, "review model new.csv --examples rows.csv -o {}"),
    "merge": (".csv", ["coded.csv", "review.xlsx"], False, "merge coded.csv review.xlsx -o {}"),
    "export": (".onnx", ["model/tree.json"], True, "export model -o {}"),
    "review()": (".xlsx", ["new.csv"], False, lambda m, x, **o: hierloss.review(m, "new.csv", x, **o)),
    "merge()": (
        ".csv",
        ["coded.csv"],
        False,
        lambda m, x, **o: hierloss.merge("coded.csv", "review.xlsx", x, **o),
    ),
    "summarize_month()": (
        ".html",
        ["new.csv"],
        True,
        lambda m, x, **o: hierloss.summarize_month(m, "new.csv", x, **o),
    ),
    "export()": (".onnx", ["model/tree.json"], True, lambda m, x, **o: m.export(x, **o)),
}
FOLDERS = {  # with a file that each would replace
    "calibrate": ("model.json", "calibrate model rows.csv -o {}"),
    "calibrate()": ("model.json", lambda m, x, **o: m.calibrate("rows.csv").save(x, **o)),
    "train": ("metrics.json", f"train {TRAIN} logger=csv output_dir={{}}"),
    "sweep": ("results.csv", f"train -m {TRAIN} seed=0 output_dir={{}}"),
    "compare": ("comparison.png", f"compare {TRAIN} methods=[softmax] seeds=1 output_dir={{}}"),
    "fit()": (
        "report.html",
        lambda m, x, **o: hierloss.fit(
            "rows.csv", encoder="spelling", max_epochs=1, folds=0, output_dir=x, **o
        ),
    ),
}


@pytest.fixture
def write(cli, office, tmp_path, monkeypatch):
    """Runs a writer in a folder with a month's files. With `fails`, it checks that no file there changed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hierloss.training._results.write_report", lambda output, _: output.write_text(""))
    monkeypatch.setattr("hierloss._report.pages._plots", lambda *_: [])
    shutil.copytree(office / "run/model", "model")
    shutil.copy(office / "codes.csv", "codes.csv")
    (rows := office_rows(120, 5)).to_csv("rows.csv", index=False)
    rows[["text"]][:20].to_csv("new.csv", index=False)
    cli("predict", "model", "new.csv", "-o", "coded.csv")
    cli("review", "model", "new.csv", "-o", "review.xlsx")
    fill("review.xlsx", lambda _: "011")

    def contents():
        return {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file() and x.name != "own.csv"}

    def write(writer, path, *, overwrite=False, fails=None):
        before = contents()
        if isinstance(writer, str):
            word = "overwrite=true" if "output_dir" in writer else "--overwrite"
            message = cli(*writer.format(path).split(), *[word] * overwrite, fails=bool(fails))
        elif fails:
            with pytest.raises((ValueError, OSError)) as error:
                writer(Classifier.load("model"), path, overwrite=overwrite)
            message = str(error.value)
        else:
            writer(Classifier.load("model"), path, overwrite=overwrite)
        assert not fails or (fails in message and contents() == before)

    return write


@pytest.fixture
def quick_export(monkeypatch):
    """An empty graph with the real metadata, since tracing one takes seconds."""
    from onnxscript import ir

    class Program:
        model = ir.Model(ir.Graph([], [], nodes=[]), ir_version=10)

    monkeypatch.setattr("torch.onnx.export", lambda *_, **__: Program)


@pytest.mark.parametrize("name", FILES)
def test_a_file_replaces_only_its_own_kind_unless_told(write, quick_export, name):
    suffix, inputs, replaces_own, writer = FILES[name]
    out = Path(f"out{suffix}")
    for link in (os.link, os.symlink):
        for file in inputs:
            link(file, out)
            write(writer, out, overwrite=True, fails="is the input")
            out.unlink()

    sheet = pd.read_excel("review.xlsx", dtype=str, engine="calamine")
    coded = pd.read_csv("coded.csv", dtype=str)
    for stranger in (sheet, coded.assign(checked="yes"), coded.assign(review="done"), coded[["text"]]):
        stranger.to_excel(out) if suffix == ".xlsx" else stranger.to_csv(out)
        write(writer, out, fails="overwrite")
    write(writer, out, overwrite=True)
    write(writer, out, fails=None if replaces_own else "overwrite")
    out.chmod(0o444)
    write(writer, out, overwrite=True, fails="read-only")


def test_predict_and_check_leave_each_others_files_and_a_merged_month(write):
    write(FILES["check"][3], "coded.csv", fails="no earlier output of this kind")
    for name in ("check", "merge"):
        write(FILES[name][3], f"{name}.csv")
        write(FILES["predict"][3], f"{name}.csv", fails="no earlier output of this kind")
    write("check rows.csv data.taxonomy=codes.csv -o {}", "codes.csv", overwrite=True, fails="is the input")


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_is_replaced_only_when_told_and_is_as_private_as_its_rows(write, name):
    (file, writer), out = FOLDERS[name], Path("out")
    out.mkdir()
    shutil.copy("review.xlsx", out / file)
    write(writer, out, fails="out")
    shutil.rmtree(out)

    Path("rows.csv").chmod(0o600)
    write(writer, out)
    ours = [
        x for x in (out, *out.rglob("*")) if not {"csv", "lightning_logs", "multirun.yaml"} & set(x.parts)
    ]
    assert not [x for x in ours if x.stat().st_mode & 0o077 and (name, x) != ("sweep", out)]
    write(writer, out, fails="overwrite" if name != "sweep" else "already holds")
    (out / file).chmod(0o400)
    write(writer, out, overwrite=True, fails="read-only")


def test_no_run_replaces_the_model_that_it_starts_from(write):
    for name in ("calibrate", "calibrate()"):
        write(FOLDERS[name][1], "model", overwrite=True, fails="is the input")
    write(f"train {TRAIN} start_from=model output_dir={{}}", ".", overwrite=True, fails="is the input")
    Classifier.load("model").save("model")  # which loses nothing


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_as_private_as_its_rows(write, quick_export, name):
    suffix, inputs, _, writer = FILES[name]
    write(writer, out := Path(f"out{suffix}"))
    assert out.stat().st_mode == Path("new.csv").stat().st_mode
    Path(inputs[0]).chmod(0o400)
    write(writer, out, overwrite=True)
    assert out.stat().st_mode & 0o777 == 0o600


def test_a_draft_is_private_while_it_is_written(write, monkeypatch):
    modes, answer = [], Classifier.answer

    def watched(*arguments, **options):
        modes.extend(x.stat().st_mode & 0o777 for x in Path().glob(".*.part"))
        return answer(*arguments, **options)

    monkeypatch.setattr(Classifier, "answer", watched)
    Path("new.csv").chmod(0o600)
    write(FILES["predict"][3], "out.parquet")
    assert set(modes) == {0o600}


def test_a_model_stays_private_after_its_rows_are_gone(tmp_path, quick_fit):
    office_rows(100).to_csv(rows := tmp_path / "rows.csv")
    rows.chmod(0o600)
    model = quick_fit(rows, max_epochs=1, folds=0)
    rows.unlink()
    model.save(tmp_path / "a")
    Classifier.load(tmp_path / "a").save(tmp_path / "b")
    assert not any(x.stat().st_mode & 0o077 for x in tmp_path.rglob("*"))


def test_a_group_keeps_its_access_only_if_it_is_the_same_group(tmp_path):
    (file := tmp_path / "out").touch()
    own = file.stat().st_gid
    for origin, mode in ((Origin((), frozenset([own])), 0o660), (Origin((), frozenset([own + 1])), 0o600)):
        file.chmod(0o666)
        origin.restrict(file)
        assert file.stat().st_mode & 0o777 == mode
