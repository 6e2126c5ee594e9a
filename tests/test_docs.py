import re
import shlex
import shutil
from pathlib import Path

import pytest

from hierloss.encoders import _text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.fixture
def folder(toy, tiny_encoder, tmp_path, monkeypatch):
    """A working folder with rows.csv, and a tiny encoder in place of the default."""
    shutil.copy(toy / "train.csv", tmp_path / "rows.csv")
    monkeypatch.chdir(tmp_path)

    def on_tiny(opener):
        return lambda name, *more, **options: opener(
            name if Path(name).is_dir() else str(tiny_encoder), *more, **options
        )

    for opener in ("open_pretrained", "ModelFiles"):
        monkeypatch.setattr(_text, opener, on_tiny(getattr(_text, opener)))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.stem not in ("choosing-a-method", "files", "metrics")],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, folder):
    exec(examples(page), {})


def test_the_commands_for_experiments_run(cli, folder, optuna, monkeypatch):
    monkeypatch.setattr("hierloss.training._run.write_report", lambda *_: None)
    text = (ROOT / "docs/experiments.md").read_text().replace("\\\n", "").replace("n_trials=20", "n_trials=2")
    for line in re.findall(r"^hierloss (.*)", text, re.MULTILINE):
        cli(*shlex.split(line), "trainer.max_epochs=1")
    assert Path("sweep/3/metrics.json").exists()
    assert "encoder.dropout" in Path("search/optimization_results.yaml").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
