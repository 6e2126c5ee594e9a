"""What the docs of commit 41bc518 show keeps working. Never regenerate its files; add a later release's."""

import doctest
import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from hierloss._cli import parse
from tests.released import surface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "41bc518.json").read_text())
PAGES = {
    page: surface.examples(text)
    for page, text in re.findall(
        r"^=== (.*?)\n(.*?)(?=^=== |\Z)", (HERE / "41bc518.txt").read_text(), re.M | re.S
    )
}


def test_every_call_that_was_valid_still_is():
    now = surface.signatures()
    for name, before in RELEASED["signatures"].items():
        assert name in now
        if before is not None:
            positional = [p for p in before if p[1] == "POSITIONAL_OR_KEYWORD"]
            assert now[name][: len(positional)] == positional, name
            takes_any = any(p[1] == "VAR_KEYWORD" for p in now[name])
            assert all(p in now[name] or (takes_any and p[1] == "KEYWORD_ONLY") for p in before), name
            assert all(p[2] or p[1].startswith("VAR") for p in now[name] if p not in before), name


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_there(command):
    assert set(RELEASED["flags"][command]) <= surface.flags(surface.output(command, "--help"))


@pytest.mark.parametrize("choice", RELEASED["settings"])
def test_every_setting_can_be_set_and_keeps_its_default_or_leaves_it_to_the_plan(choice):
    before, now = RELEASED["settings"][choice], surface.settings(*choice.split())
    assert all(now[key] in (value, None) for key, value in before.items())
    if "methods" in before:  # a `method.` key would apply to each of them
        before = {key: value for key, value in before.items() if not key.startswith("method.")}
    written = [f"{key}={json.dumps(value)}".replace('"', "") for key, value in before.items()]
    assert before.items() <= surface.settings(*choice.split(), *written).items()


@pytest.mark.parametrize("page", [page for page, (python, _) in PAGES.items() if python])
def test_the_python_examples_run(page, docs_folder, office):
    code, today = PAGES[page][0], HERE.parents[1] / page
    if page != "docs/files.md" and today.exists() and surface.examples(today.read_text())[0] == code:
        pytest.skip("today's page has the same examples, and they are run there")
    if code.startswith(">>>"):
        assert not doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(code, {}, page, "", 0))[0]
    else:
        pd.read_csv(office / "codes.csv", dtype=str).to_excel("naics.xlsx", index=False)
        # With the changelog's step for a list of classes that is not in the tree's order.
        exec(code.replace("from_paths(class_names)", "from_paths(set(class_names))"), {})


@pytest.mark.parametrize("line", sorted({line for _, commands in PAGES.values() for line in commands}))
def test_the_commands_are_understood(line):
    """Those of the guide and of the experiments are also run, from today's pages."""
    arguments = parse(shlex.split(line))
    if arguments.command in ("train", "compare") and not arguments.multirun:
        shown = surface.settings(arguments.command, *arguments.overrides)
        assert shown["data.kind"] == "text"
