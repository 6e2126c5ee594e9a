import gc
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from socket import if_nameindex

import pytest
import torch
from hypothesis import settings

import hierloss
from hierloss._cli import main
from tests.toy import TAXONOMY, office_rows, save_tiny_encoder, toy_rows

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
gc.set_threshold(100_000)  # with torch loaded, the usual collections take an eighth of the tests' time
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
)


def pytest_collection_finish():
    gc.freeze()  # some libraries collect again and again, and would walk all modules each time


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Embeddings go to a folder of the tests' own."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("HIERLOSS_CACHE", str(folder))
        yield


@pytest.fixture(autouse=True, scope="session")
def _float32():
    """So that the tests do the same on every processor."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hierloss.training._plan.cpu_has_bfloat16", lambda: False)
        yield


@pytest.fixture(autouse=True, scope="session")
def draw_plot():
    """A page's plots are made but not rendered, which is slow. Gives what renders one, for `tests/report`."""
    from hierloss._report import pages

    with pytest.MonkeyPatch.context() as patch:
        real = pages._data_url
        patch.setattr(pages, "_data_url", lambda figure: "data:,")
        yield real


@pytest.fixture(scope="module", params=["cpu", "device"])
def either_path(request):
    """Runs a test twice on the CPU: with the CPU's short cuts, and with the operations that a GPU gets."""
    import hierloss.functional
    import hierloss.methods

    names = (
        [name for name in sys.modules if name.startswith("hierloss.")] if request.param == "device" else []
    )
    real = hierloss._core.tensors.is_eager_cpu

    def only_for_errors(values):
        return sys._getframe(1).f_code.co_name in ("require", "refuse_unless") and real(values)

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            if "is_eager_cpu" in vars(sys.modules[name]):
                patch.setattr(sys.modules[name], "is_eager_cpu", only_for_errors)
        yield


@pytest.fixture
def loopback(monkeypatch):
    """A test's processes talk to each other within the machine."""
    name = next(name for _, name in if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", name)


@pytest.fixture
def optuna():
    """Optuna without its own log handler, which would outlive the stream that a test captures."""
    import optuna

    optuna.logging.disable_default_handler()


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets beside the checkout; tests that need it skip without it."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no ../shared")
    return folder


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with train.csv, val.csv and test.csv."""
    folder = tmp_path_factory.mktemp("toy")
    for seed, (split, rows) in enumerate({"train": 400, "val": 400, "test": 200}.items()):
        toy_rows(rows, seed).to_csv(folder / f"{split}.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def overrides(toy, tiny_encoder):
    """Those of a short run on the toy task."""
    files = [f"data.{split}={toy / split}.csv" for split in ("train", "val", "test")]
    recipe = ["trainer.max_epochs=3", "data.batch_size=32", "encoder.lr=3e-3", "method.lr=2e-2"]
    return ["data=text", *files, f"encoder.name={tiny_encoder}", "trainer.accelerator=cpu", *recipe]


@pytest.fixture(scope="session")
def run(overrides, tmp_path_factory):
    """The folder of that run, which tests must leave as it is."""
    folder = tmp_path_factory.mktemp("run")
    assert main(["train", *overrides, f"output_dir={folder}"]) == 0
    return folder


@pytest.fixture(scope="session")
def office(tmp_path_factory):
    """A folder with codes.csv, archive.csv, and a run on them with folds."""
    folder = tmp_path_factory.mktemp("office")
    (folder / "codes.csv").write_text(TAXONOMY)
    office_rows(1200).to_csv(folder / "archive.csv", index=False)
    files = [f"data.train={folder / 'archive.csv'}", f"data.taxonomy={folder / 'codes.csv'}"]
    recipe = [
        "encoder=spelling",
        "encoder.spelling=16",
        "method.lr=3e-2",
        "data.non_answers=[n/a,don't know]",
    ]
    assert main(["train", *files, *recipe, f"output_dir={folder / 'run'}"]) == 0
    return folder


@pytest.fixture(scope="session")
def coder(office):
    """That run's model."""
    return hierloss.Classifier.load(office / "run/model")


@pytest.fixture
def quick_fit(office):
    """`hierloss.fit` with a small model and that taxonomy."""
    recipe = {"encoder": "spelling", "encoder_options": {"spelling": 16}, "method_options": {"lr": 3e-2}}
    return partial(hierloss.fit, taxonomy=office / "codes.csv", max_epochs=8, **recipe)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process and gives its output; with `fails`, its one error message."""

    def call(*arguments, fails=False):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert status == int(fails), err
        assert "Traceback" not in err
        return err if fails else out

    return call


@pytest.fixture
def docs_folder(toy, tiny_encoder, tmp_path, monkeypatch):
    """A working folder with rows.csv, and a tiny encoder in place of the default."""
    from hierloss.encoders import _text
    from hierloss.training import _plan

    shutil.copy(toy / "train.csv", tmp_path / "rows.csv")
    monkeypatch.chdir(tmp_path)

    def on_tiny(opener):
        return lambda name, *more, **options: opener(
            name if Path(name).is_dir() else str(tiny_encoder), *more, **options
        )

    for opener in ("open_pretrained", "ModelFiles"):
        monkeypatch.setattr(_text, opener, on_tiny(getattr(_text, opener)))
    monkeypatch.setattr(_plan, "open_tokenizer", on_tiny(_plan.open_tokenizer))
