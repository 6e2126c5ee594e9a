"""What earlier releases saved, turned into today's format as it is opened. No other module knows of it.

Format 4 has no names and no shortlist, and its runs had folds or split a tenth off at any size.
Format 3 has no model card, and its config.yaml holds defaults where today's holds the plan's choices. Its
models of sets have no limits of familiar rows, and do not know how often a node is a label. Its archive
ignores a row's numbers, and its evidence may count each group of repeats once. Format 2 has no
trees of classes either. Format 1 has no archive, no figures and no spelling, and split its rows by position.

The commands read a model's manifest before they load torch, so this module does not load it either.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hierloss._settings import (
    METHOD_RATES,
    OPTIMIZERS,
    SCHEDULERS,
    SETTINGS_HEADING,
    TEXT_MODEL,
    DataSettings,
    Settings,
    as_given,
)

if TYPE_CHECKING:
    from torch import Tensor

    from hierloss._data.corpus import Corpus
    from hierloss._data.gather import Gathered
    from hierloss._data.splits import Split

FORMAT = 5  # of model folders, checkpoints and a run's config.yaml alike

_TEXT_ENCODER_1 = {"max_length": 256, "pooling": "mean", "spelling": 0, "typos": 0.0}
_DEFAULTS_3: dict[str, dict[str, Any]] = {  # by group, or by kind of encoder
    "data": {"val_fraction": 0.1, "test_fraction": 0.1, "text": "text", "label": "label"},
    "method": {"margin": 2.0, "cross_entropy": 0.5},
    "spelling": {"spelling": 256, "typos": 0.3},
    "text": {"spelling": 256, "typos": 0.3, "name": TEXT_MODEL, "freeze": False, "pooling": "auto"}
    | {"words": 0.7, "dropout": 0.2, "lr": 1e-4, "weight_decay": 0.01},
    "linear": {"components": 1024},
    "mlp": {"components": 1024, "width": 512, "depth": 2, "dropout": 0.2, "lr": 3e-3, "weight_decay": 0.1},
    "own": {"freeze": False, "weight_decay": 0.01},
}


def check_format(version: object, source: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{source} was not saved by hierloss: its format is {version!r}")
    if version > FORMAT:
        raise ValueError(f"{source} has format {version}, and this hierloss reads up to {FORMAT}; upgrade it")


def stand_in(folder: Path) -> Path:
    """Where format 1 kept a model folder while it was being replaced."""
    return folder.parent / f"{folder.name}.previous"


def upgraded_manifest(saved: dict[str, Any]) -> dict[str, Any]:
    """The content of model.json."""
    kind = saved["encoder"] if saved["encoder"] in ("text", "own") else "numbers"
    return {"metrics": {}} | saved | {"columns": {"kind": kind} | saved["columns"]}


def upgraded_state(state: dict[str, "Tensor"], tree: Any, version: int) -> dict[str, "Tensor"]:
    """The tensors of a model's method and of its decider, as one dictionary."""
    import torch

    if "outdated" in state:
        return state
    are_sets = "platt" in state
    flags = dict.fromkeys(
        ("trained_on_all", "approximate", "uses_within", "recalls_numbers"), torch.tensor(False)
    )
    state = flags | {"softness": torch.tensor(1.0), "recalled_share": torch.tensor(0.0)} | state
    # Format 1 counted every row, and so did `data.val` and an audit, which may leave one of these marks.
    recalled = "held_out.agreement" in state and state["held_out.agreement"].isfinite().any()
    is_sound = version == 1 or bool(recalled or (state["trained_on_all"] and not state["approximate"]))
    outdated = are_sets or (not is_sound and "held_out.nodes" in state)
    state |= {"outdated": torch.tensor(outdated), "is_audited": torch.tensor(True)}
    agreement = state.get("held_out.agreement", torch.tensor([torch.inf]))
    state["usual_known"] = agreement.isfinite().float().mean()
    if "archive.nodes" in state:
        ones = torch.ones_like(state["archive.nodes"])
        state |= {"archive.rows": ones, "archive.mixed": ones == 0, "archive.disputed": ones == 0}
    if are_sets:  # a node is taken to be a label as often as each of its children is
        weights = {f"method.{key}": x for key, x in state.items() if key.startswith(("head.", "hidden."))}
        children = tree.edges[:, 0].bincount(minlength=len(tree))[1:]
        return state | weights | {"label_shares": 1 / (1 + children), "test": torch.zeros(0)}
    state.setdefault("calibrator.fingerprint", torch.tensor(list(tree.fingerprint)).float())
    for half in ("guide", "held_out"):
        if f"{half}.nodes" in state:
            state.setdefault(f"{half}.agreement", torch.full(state[f"{half}.nodes"].shape[:1], torch.inf))
    return state


def upgrade_checkpoint(checkpoint: dict[str, Any], source: object) -> None:
    """In place, as Lightning goes on to read it."""
    saved = checkpoint.get("hierloss", {})
    check_format(saved.get("format"), source)
    if saved["format"] < 4:
        saved["method"] = saved["method"] | {"name": saved["method"]["name"] or "own"}
    if not saved["encoder"]["name"]:
        saved["encoder"] = {"name": "own", "description": {}}
    if best := checkpoint.get("callbacks", {}).get("BestEpoch"):
        least = min((epoch["val/tree_distance"] for epoch in best["history"]), default=math.inf)
        best.setdefault("score", math.inf)
        best.setdefault("distance", least)


def given_settings(text: str, saved: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """What the user gave for the run whose config.yaml has this `text` and this content.

    Before format 4 a default looked like a value that was given. It counts as one only if it is given `now`.
    """
    if "plan" in saved:
        given = as_given(saved)
        was_default = is_before_format_5(text) and given["data"]["test_fraction"] == 0.1
        if was_default and now["data"]["test_fraction"] is None:
            given["data"]["test_fraction"] = None
        return given
    given = {"optimizer": OPTIMIZERS["adamw"], "scheduler": SCHEDULERS["auto"]} | saved
    rates = METHOD_RATES.get(saved["method"].get("name"), ())
    defaults = {
        "data": _DEFAULTS_3["data"],
        "method": _DEFAULTS_3["method"] | dict(zip(("lr", "weight_decay"), rates, strict=False)),
        "encoder": _DEFAULTS_3.get(saved["encoder"].get("kind", "own"), {}),
    }
    if _is_format_1(text):
        defaults["encoder"] = defaults["encoder"] | _TEXT_ENCODER_1
    elif saved["encoder"].get("name") == "sentence-transformers/all-mpnet-base-v2":
        defaults["encoder"] = defaults["encoder"] | {"lr": 4e-5}
    for group, values in defaults.items():
        at_default = [key for key, default in values.items() if saved[group].get(key) == default]
        unset = [key for key in at_default if now.get(group, {}).get(key) != values[key]]
        given[group] = saved[group] | dict.fromkeys(unset)
    return given


def _is_format_1(config: str) -> bool:
    return config.startswith(f"{SETTINGS_HEADING}.\n")


def is_before_format_5(config: str) -> bool:
    """Of a run's config.yaml. Such a run treated very many rows as it did few, and had no frozen stage."""
    return bool(re.match(rf"{SETTINGS_HEADING}(, format [234])?\.", config))


def _unset_to(settings: Any, **values: Any) -> Any:
    return replace(settings, **{key: x for key, x in values.items() if getattr(settings, key, 0) is None})


def upgraded_run(config: str, settings: Settings) -> tuple[Settings, Callable[..., "Corpus"]]:
    """The settings and the `split_corpus` with which to resume the run whose config.yaml has this text."""
    from hierloss._data.corpus import split_corpus

    if not is_before_format_5(config):
        return settings, split_corpus

    def split_tenths(source: "Gathered", data: DataSettings, **options: Any) -> "Corpus":
        return split_corpus(source, _unset_to(data, val_fraction=0.1), **options)

    encoder, method = _unset_to(settings.encoder, names=False), _unset_to(settings.method, shortlist=0)
    if re.search(rf"^  name: {TEXT_MODEL}$", config, re.MULTILINE):  # whatever the texts' script
        encoder = _unset_to(encoder, name=TEXT_MODEL)
    settings = replace(
        settings, data=_unset_to(settings.data, test_fraction=0.1), encoder=encoder, method=method
    )
    if not _is_format_1(config):
        is_old = config.startswith(f"{SETTINGS_HEADING}, format 2.")  # as format 3's runs say too
        if is_old and settings.trainer_arguments.get("callbacks") and settings.data.folds is None:
            settings = replace(settings, data=replace(settings.data, folds=0))  # callbacks ruled them out
        return settings, split_tenths
    encoder = _unset_to(settings.encoder, **_TEXT_ENCODER_1)
    return replace(settings, encoder=encoder, data=replace(settings.data, folds=0)), _corpus_of_format_1


def _corpus_of_format_1(source: "Gathered", data: DataSettings, **options: Any) -> "Corpus":
    """The rows as its checkpoints were trained on them. On another split they would be tested on those."""
    from hierloss._data.corpus import split_corpus

    return split_corpus(source._replace(texts=[]), data, **options, split=_split_by_position)


def corpus_for_checkpoint(digest: str, corpus: "Corpus", source: "Gathered", data: DataSettings) -> "Corpus":
    """`corpus`, or its rows as format 1 split them if that is what has this digest."""
    if digest == corpus.digests["digest"] or data.has_sets:
        return corpus
    earlier = _corpus_of_format_1(source, data)
    return earlier if earlier.digests["digest"] == digest else corpus


def _split_by_position(
    given: dict[str, "Split"], data: DataSettings, seen: "Tensor"
) -> tuple[dict[str, "Split"], Sequence[str]]:
    import torch

    train, splits, generator = given["train"], dict(given), torch.Generator().manual_seed(data.split_seed)
    order = torch.randperm(len(seen), generator=generator)
    fresh = order[~seen[order]]
    shares = dict(zip(("val", "test"), data.shares(0), strict=True))
    wanted = {name: share * len(seen) for name, share in shares.items() if name not in given}
    supply = min(1, len(fresh) / max(sum(wanted.values()), 1))
    for name, size in wanted.items():
        rows = max(round(size * supply), 2 if name == "val" else 0)
        splits[name], fresh = train.take(fresh[:rows].sort().values), fresh[rows:]
    splits["train"] = train.take(torch.cat([fresh, seen.nonzero()[:, 0]]).sort().values)
    val = splits.pop("val")
    halves = torch.randperm(len(val.keys), generator=generator).chunk(2)
    splits["tuning"], splits["held_out"] = map(val.take, halves)
    return splits, []
