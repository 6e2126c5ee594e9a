"""report.html as Chromium shows it."""

import os
import re
import shutil

import matplotlib
import pytest
import torch
from playwright.sync_api import sync_playwright

from hierloss import Hierarchy
from hierloss._core.nodes import Nodes
from hierloss._report import OperatingPoint, write_report
from tests.report.runs import findings

TREE = Hierarchy.from_paths(["Animal > Dog", "Animal > Cat", "Plant > Oak"])
NO_PLOTS = {"history": [], "tradeoff": [], "promises": {}}
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's report, and checks what must hold for every one."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def show(run):
        path = tmp_path / "report.html"
        write_report(path, run)
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.locator("script, link, [href]").count() == 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
        assert not re.search(r"\b(nan|inf|None|tensor)\b", page.inner_text("body"))
        for media, width in [("print", 670), ("screen", 320), ("screen", 1200)]:
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield show
    page.close()


def words(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def sections(page):
    return page.eval_on_selector_all("section", "all => all.map(section => section.id)")


def test_a_usual_run(show):
    page = show(findings(TREE, ["Dog", "Dog", "Animal", "Cat", (), "Oak"], ["Dog"] * 5 + ["Cat"]))
    assert words(page, "h1") == ["The model answers 83.3% of the rows, and 60.0% of its answers are correct."]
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
    assert words(page, "#confusions li") == [
        "1 of 5 rows Within Animal Belong in Dog Put in Cat",
        "1 of 6 rows Belong in Animal Put in Plant",
    ]
    assert words(page, "#mistakes li") == [
        "Distance 4 75.0% confident “text 5” Label Animal › Cat Answer Plant › Oak",
        "Distance 2 75.0% confident “text 3” Within Animal Label Dog Answer Cat",
    ]
    assert "after pass 2 of 3" in page.inner_text("#learning")
    assert (page.locator("img").count(), page.locator(".notice").count()) == (6, 0)


def test_every_answer_is_the_root(show):
    nothing = OperatingPoint(0, torch.nan, 0)
    page = show(
        findings(TREE, [(), ()], ["Dog", "Oak"], history=[], tradeoff=[nothing], promises={0.9: nothing})
    )
    assert words(page, "h1") == ["The model answers none of the rows."]
    assert sections(page) == ["outcomes", "tradeoff", "levels", "tree"]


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
    assert "between 20.7% and 100%" in words(page, "header")[0]
    assert "no test rows" in page.inner_text(".notice")
    assert page.locator("#learning img").count() == 1


def test_a_flat_tree_of_numeric_rows(show):
    page = show(findings(Hierarchy.from_paths(["a", "b"]), ["a", "a"], ["a", "b"], texts=None))
    assert "levels" not in sections(page)
    assert "broader" not in page.inner_text("body")
    assert words(page, "#mistakes .text") == ["Test row 2"]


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
    write_report(tmp_path / "plain.html", run)
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        write_report(tmp_path / "styled.html", run)
        assert matplotlib.rcParams["text.usetex"]
    assert (tmp_path / "plain.html").read_bytes() == (tmp_path / "styled.html").read_bytes()


def test_no_rows_are_refused(tmp_path):
    with pytest.raises(ValueError, match="no test rows"):
        write_report(tmp_path / "report.html", findings(TREE, [], []))
