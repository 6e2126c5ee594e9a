"""What commit 5da5697 made public keeps working. Never regenerate its files; add those of a later release."""

import doctest
import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.released import surface
from tests.toy import LABELS

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "5da5697.json").read_text())
PAGES = dict(
    re.findall(r"^# (.*?)\n(.*?)(?=^# \S+\.md$|\Z)", (HERE / "5da5697.txt").read_text(), re.M | re.S)
)
RECIPE = ("lr", "weight_decay")  # whose defaults may get better
OWN_VECTORS = ("max_length", "pooling")  # whose defaults gave a model other vectors than its own


def test_every_call_that_was_valid_still_is():
    now = surface.signatures()
    for name, before in RELEASED["signatures"].items():
        assert name in now
        if before is not None:
            positional = [p for p in before if p[1] == "POSITIONAL_OR_KEYWORD"]
            assert now[name][: len(positional)] == positional, name
            corrected = OWN_VECTORS if name.endswith("TextEncoder") else ()
            assert all(any(p == q or p[0] == q[0] in corrected for q in now[name]) for p in before), name
            assert all(p[2] or p[1].startswith("VAR") for p in now[name] if p not in before), name


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_there(command):
    assert set(RELEASED["flags"][command]) <= set(surface.flags(command))


@pytest.mark.parametrize("choice", RELEASED["settings"])
def test_every_setting_keeps_its_default_and_can_be_set(choice):
    before = RELEASED["settings"][choice]
    fixed = {key: value for key, value in before.items() if not key.endswith(RECIPE + OWN_VECTORS)}
    assert fixed.items() <= surface.settings(*choice.split()).items()
    if "methods" in before:  # a `method.` key would apply to each of them
        before = {key: value for key, value in before.items() if not key.startswith("method.")}
    written = [f"{key}={json.dumps(value)}".replace('"', "") for key, value in before.items()]
    assert before.items() <= surface.settings(*choice.split(), *written).items()


@pytest.fixture
def files(toy, tmp_path, monkeypatch):
    """A working folder with every file that the examples name."""
    monkeypatch.chdir(tmp_path)
    for name in ("train.csv", "all.csv"):
        shutil.copy(toy / "train.csv", name)
    codes = ["111", "112", "113", "121", "122", "123"]
    titles = ["Animal", "Plant", *(label.rpartition("> ")[2] for label in LABELS)]
    taxonomy = pd.DataFrame({"code": ["11", "12", *codes], "title": titles})
    for name in ("naics.xlsx", "naics_2017.xlsx", "naics_2022.xlsx"):
        taxonomy.to_excel(name, index=False)
    taxonomy.to_csv("naics.csv", index=False)
    Path("topics.tsv").write_text("parent\tchild\nall\tA\nall\tB\nA\tC\nB\tC\n")
    rows = pd.concat([pd.read_csv(toy / f"{split}.csv") for split in ("train", "val", "test")] * 3)
    code = rows.label.map(dict(zip(LABELS, codes, strict=True)))
    text = rows.label.map(LABELS) + [f" {row}" for row in range(len(rows))]  # easy enough for 95%
    rows = pd.DataFrame({"text": text, "Name": "", "Description": text, "label": code, "Code": code})
    for name in ("coded.xlsx", "Coded 2025.xlsx", "recoded.xlsx"):
        rows[:1500].to_excel(name, index=False)
    rows[-20:].drop(columns="Code").to_excel("new.xlsx", index=False)
    rows[-20:].to_csv("audited.csv", index=False)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]])
def test_the_python_examples_run(page, files, tiny_encoder):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.S))
    if code.startswith(">>>"):
        assert not doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(code, {}, page, "", 0))[0]
    else:
        names, quick = {}, code.replace("sentence-transformers/all-MiniLM-L6-v2", tiny_encoder.as_posix())
        exec(compile(quick, page, "exec", optimize=quick != code), names)  # a tiny encoder knows no English
        assert names["tree"].height == 2


@pytest.mark.parametrize("page", [page for page in PAGES if "\nhierloss " in PAGES[page]])
def test_the_commands_run(page, files, cli, tiny_encoder):
    for line in re.findall(r"^hierloss (.*)", PAGES[page].replace("\\\n", ""), re.M):
        command = shlex.split(line)
        quick = [f"encoder.name={tiny_encoder}", "trainer.max_epochs=1"]
        assert cli(*command, *(quick if command[0] in ("train", "compare") else []))
