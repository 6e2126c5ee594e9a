"""One function per command. Each imports only what it needs."""

import json
import logging
import os
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def train(arguments: Namespace) -> None:
    from hierloss._cli.config import compose_settings

    settings = compose_settings(arguments.overrides)
    if arguments.show_config:
        return _show(settings)
    from hierloss.training._run import train

    with _lightning():
        return train(settings)


def compare(arguments: Namespace) -> None:
    from hierloss._cli.config import compose_comparison

    runs = compose_comparison(arguments.overrides)
    if arguments.show_config:
        return _show(runs[0])
    from hierloss.training._compare import compare

    with _lightning():
        return compare(runs)


def predict(arguments: Namespace) -> None:
    from hierloss._cli.coding import predict_file

    print(predict_file(arguments))


def evaluate(arguments: Namespace) -> None:
    from hierloss._classifier.scoring import score, score_table
    from hierloss._cli.coding import answer_labelled_file

    policy, answers, target = answer_labelled_file(arguments)
    scores = score(policy.model.tree, answers, target, policy.acceptable)
    print(
        json.dumps(scores, indent=2) if arguments.json else score_table(f"{len(target):,} rows", {"": scores})
    )


def taxonomy(arguments: Namespace) -> None:
    from hierloss.io._taxonomy import describe_taxonomy

    options = ("kind", "keep_parent", "sep", "columns", "sheet", "lengths")
    print(describe_taxonomy(arguments.file, **{key: getattr(arguments, key) for key in options}))


def export(arguments: Namespace) -> None:
    from hierloss._classifier.export import export_onnx
    from hierloss._classifier.model import Model

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    export_onnx(Model.load(arguments.model), arguments.output)
    print(f"Wrote {arguments.output}.")


def _show(settings: dict[str, Any]) -> None:
    import yaml

    print(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False), end="")


@contextmanager
def _lightning() -> Iterator[None]:
    """Without Lightning's advice."""
    import lightning  # noqa: F401  (it sets its loggers' levels on import)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        yield
