import re
import subprocess
import sys
import zipfile
from pathlib import Path

import hierloss
from tests.toy import toy_features

ROOT = Path(__file__).parents[1]


def test_a_built_wheel_trains_away_from_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)  # an sdist first, and the wheel from that
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    toy_features(200).to_csv(tmp_path / "site/rows.csv", index=False)
    script = "import hierloss._cli as cli; print(cli.__file__); raise SystemExit(cli.main())"
    command = [
        sys.executable,
        "-c",
        script,
        "train",
        "data=features",
        "data.train=rows.csv",
        "trainer.max_epochs=1",
    ]
    done = subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert str(tmp_path / "site") in done.stdout
    assert (tmp_path / "site/runs/1/report.html").exists()


def test_every_public_name_is_in_the_api_reference():
    reference = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/metrics.md").read_text()
    reference += (ROOT / "docs/choosing-a-method.md").read_text()
    for package in (hierloss, *(getattr(hierloss, name) for name in hierloss._SUBPACKAGES)):
        for name in package.__all__:
            assert getattr(package, name).__doc__, name
            assert re.search(rf"[`.]{name}[`(.]", reference), name
