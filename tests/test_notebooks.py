import os
import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_clean_and_runs_in_an_empty_folder(path, cli, tmp_path, monkeypatch):
    """In this process, since a kernel and each of its commands would take longer to start than to work."""
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert cells and not any(cell.outputs or cell.execution_count for cell in cells), "clear the outputs"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.environ["PATH"])  # so that a notebook's change is undone
    code = "\n".join(cell.source for cell in cells).replace("\\\n", "")
    code = re.sub(r"^!hierloss (.*)", lambda line: f"cli(*{shlex.split(line[1])})", code, flags=re.MULTILINE)
    exec(code, {"cli": cli})
    plt.close("all")
