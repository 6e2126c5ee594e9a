"""report.html as Chromium shows it."""

import matplotlib
import pytest
import torch

from hierloss import Hierarchy, fit, summarize_month
from hierloss._core.nodes import Nodes
from hierloss._report.outcomes import Coded, OperatingPoint
from hierloss._report.pages import write_report
from hierloss._tables.output import Output
from tests.report.runs import findings
from tests.toy import office_rows, toy_rows

TREE = Hierarchy.from_paths(["Animal > Dog", "Animal > Cat", "Plant > Oak"])
NO_PLOTS = {"history": [], "tradeoff": [], "promises": {}}


def words(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def sections(page):
    return page.eval_on_selector_all("section", "all => all.map(section => section.id)")


def test_a_usual_run(show):
    page = show(findings(TREE, ["Dog", "Dog", "Animal", "Cat", (), "Oak"], ["Dog"] * 5 + ["Cat"]))
    assert words(page, "h1") == ["The model gives exactly the right code to 33.3% of the rows."]
    assert (
        "It answers 83.3% of the rows, and 60.0% of its answers are correct." in words(page, "#outcomes")[0]
    )
    assert words(page, ".cards li") == [
        "Exactly right 33.3% 2 rows",
        "Right, but broader 16.7% 1 row",
        "Left to a person 16.7% 1 row",
        "Wrong 33.3% 2 rows",
    ]
    assert words(page, "#outcomes p b") == ["1.5", "1.50"]
    assert words(page, "#tradeoff tbody tr") == [
        "90% 91.2% 62.5% 0.8",
        "99.5% Refused: the validation rows cannot back this promise",
    ]
    assert words(page, "#reliability b") == ["15.0 percentage points"]
    assert words(page, "#levels tbody tr") == ["1 2 6 66.7% 16.7% 16.7%", "2 3 6 33.3% 33.3% 33.3%"]
    assert words(page, "#branches tbody tr") == ["Animal 6 33.3% 33.3% 33.3% 1.50"]
    assert words(page, "#confusions li") == [
        "1 of 5 rows Within Animal Belong in Dog Put in Cat",
        "1 of 6 rows Belong in Animal Put in Plant",
    ]
    assert words(page, "#mistakes li") == [
        "Distance 4 75.0% confident “text 5” Test row 6 Label Animal › Cat Answer Plant › Oak",
        "Distance 2 75.0% confident “text 3” Test row 4 Within Animal Label Dog Answer Cat",
    ]
    assert "after pass 2 of 3" in page.inner_text("#learning")
    assert (page.locator("img").count(), page.locator(".notice").count()) == (6, 0)


def test_full_codes_come_before_anything_that_counts_broader_answers(show):
    coded = {
        None: {0.9: Coded(0.5, 0.93, 0.6), 0.95: Coded(0.25, 1.0, 0.3), 0.98: Coded(None, None, 0.1)},
        1: {0.9: Coded(1.0, 0.9, 1.0), 0.95: Coded(0.0, None, 0.0), 0.98: Coded(None, None, 0.0)},
    }
    more = {"places": [("a/<b>.xlsx", 1207)], "changes": {"carried over": ["<i>9 became 1"]}}
    earlier = {"accuracy": 0.5, "tree_distance": 1.25}
    page = show(findings(TREE, ["Cat"], ["Dog"], coded=coded, earlier=earlier, **more, **NO_PLOTS))
    assert words(page, "h1") == ["At 95% precision, the model gives a full code to 25.0% of the rows."]
    assert sections(page)[0] == "coded"
    assert words(page, "#coded tbody tr") == [
        "Full code 50.0% 93.0% correct 25.0% 100% correct Refused 10.0% in hindsight",
        "Level 1 or deeper 100% 90.0% correct 0% Refused 0% in hindsight",
    ]
    assert words(page, "#mistakes .place") == ["Row 1207 of <b>.xlsx"]
    assert words(page, "#earlier b") == ["50.0%", "1.25", "0%", "2.00"]
    assert words(page, "#changes details") == ["Carried over: 1 <i>9 became 1"]


def test_a_months_summary(show, coder, tmp_path):
    rows, file = office_rows(600, 5), tmp_path / "month.html"
    figures = summarize_month(coder, rows, file, precision=0.9, leaves_only=True)
    page = show(file)
    assert words(page, "h1") == [f"The model coded {figures['coded']:.1%} of the table by itself."]
    assert f"Expected {figures['expected']:.1%}" in words(page, ".cards li")[1]
    low, high = (figures["branches"]["Farms"][end] for end in ("low", "high"))
    assert any(x.startswith("01 Farms") and f" {low:.0f}–{high:.0f} " in x for x in words(page, "#counts tr"))
    assert page.locator(".notice").count() == 0
    summarize_month(coder, rows[rows.label < "02"], file)
    assert "unlike the rows" in show(file).inner_text("#warnings")
    summarize_month(coder, rows[:0], file)
    assert sections(show(file)) == ["outcomes"]


def test_a_run_on_sets_of_labels(show, tmp_path):
    rows = toy_rows(200).assign(label=lambda table: table.label + "|<b &amp; Thing")
    fit(
        rows,
        label_sep="|",
        encoder="spelling",
        encoder_options={"spelling": 8},
        max_epochs=2,
        output_dir=tmp_path,
    )
    page = show(tmp_path / "report.html")
    assert sections(page) == ["outcomes", "tradeoff", "levels", "nodes", "mistakes", "learning"]
    assert "<b &amp; Thing" in page.inner_text("#mistakes")


def test_every_answer_is_the_root(show):
    nothing = OperatingPoint(0, torch.nan, 0)
    page = show(
        findings(TREE, [(), ()], ["Dog", "Oak"], history=[], tradeoff=[nothing], promises={0.9: nothing})
    )
    assert "It answers none of the rows." in page.inner_text("#outcomes")
    assert sections(page) == ["outcomes", "tradeoff", "levels", "branches", "tree"]


def test_one_right_validation_row_after_one_epoch(show):
    history = [{"epoch": 1.0, "train/loss": torch.nan, "val/tree_distance": 0.0}]
    changes = {
        "split": "validation",
        "history": history,
        "best_epoch": 1,
        "tradeoff": [OperatingPoint(1, 1, 2)],
    }
    page = show(findings(TREE, ["Dog"], ["Dog"], confidence=1.0, **changes))
    assert "no mistakes" in page.inner_text("#mistakes")
    assert "between 20.7% and 100%" in words(page, "#outcomes")[0]
    assert "no test rows" in page.inner_text(".notice")
    assert page.locator("#learning img").count() == 1


def test_a_flat_tree_of_numeric_rows(show):
    page = show(findings(Hierarchy.from_paths(["a", "b"]), ["a", "a"], ["a", "b"], texts=None))
    assert "levels" not in sections(page)
    assert "broader" not in page.inner_text("body")
    assert words(page, "#mistakes .place") == ["Test row 2"]


def test_seventeen_levels_and_an_answer_below_its_label(show):
    left, right = (tuple(f"{side}{j}" for j in range(1, 18)) for side in "LR")
    tree = Hierarchy.from_paths([left, right], internal_labels=True)
    page = show(findings(tree, [left, left, right[:1]], [right, left[:2], ()], **NO_PLOTS))
    assert page.locator("#levels tbody tr").count() == 17
    assert words(page, "#mistakes dl") == [
        "Label R1 › … › R17 Answer L1 › … › L17",
        "Label L1 › L2 Answer L1 › … › L17",
        "Label No category Answer R1",
    ]
    assert "Stop at L1 › L2 Put in L3" in words(page, "#confusions dl")


def test_the_users_text_stays_text(show):
    names = [r"$5 \to $9 <b>&amp;", "製造業 صناعة", "W" * 5000]
    texts = ["<script>document.title = 'x'</script> {{ 1 + 1 }}", "y" * 100_000]
    tree, labels = Hierarchy.from_paths([(name,) for name in names]), [(name,) for name in names]
    page = show(findings(tree, labels[1:], labels[:2], texts=texts, encoder="<i>" + "e" * 300, **NO_PLOTS))
    assert words(page, "#mistakes .text") == [f"“{texts[0]}”", f"“{'y' * 399}…”"]
    assert words(page, "#mistakes dd") == [names[0], names[1], names[1], "W" * 159 + "…"]
    assert "<i>eee" in page.inner_text("footer")


def test_codes_stand_beside_their_titles(show):
    keys, titles = ["", "01", "02", "011"], ["", "Farms", "Mines", "Rice"]
    tree = Hierarchy(Nodes(parents=[0, 0, 0, 1], keys=keys, lengths=[0, 1, 1, 1], titles=titles))
    page = show(findings(tree, ["02"], ["011"], **NO_PLOTS))
    assert words(page, "#mistakes dd") == ["Farms › 011 Rice", "02 Mines"]


def test_a_hundred_thousand_labels_make_a_small_page(show, tmp_path):
    tree = Hierarchy.from_paths([(f"{i // 100}", f"{i}") for i in range(100_000)])
    page = show(findings(tree, tree.labels.roll(30), tree.labels, **NO_PLOTS))
    assert words(page, "#levels tbody tr")[0] == "1 1,000 100,000 70.0% 0% 30.0%"
    assert (tmp_path / "report.html").stat().st_size < 300_000


def test_the_page_does_not_depend_on_the_users_matplotlib_settings(tmp_path):
    run = findings(TREE, ["Dog"], ["Cat"], **NO_PLOTS)
    write_report(Output(tmp_path / "plain.html"), run)
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        write_report(Output(tmp_path / "styled.html"), run)
        assert matplotlib.rcParams["text.usetex"]
    assert (tmp_path / "plain.html").read_bytes() == (tmp_path / "styled.html").read_bytes()


def test_no_rows_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no test rows"):
        write_report(Output(tmp_path / "report.html"), findings(TREE, [], []))
