"""A model as one ONNX graph."""

import json
import warnings
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hierloss._classifier.archive import hash_characters, lower_case
from hierloss._classifier.judge import Judge
from hierloss._classifier.parts import method_key
from hierloss._core.head import CascadeHead
from hierloss._tables.writers import atomic_file, naming
from hierloss.encoders import Encoder, TextEncoder
from hierloss.encoders._numeric import LinearEncoder
from hierloss.encoders._spelling import MOST_CHARACTERS, code_points
from hierloss.encoders._views import Views, ViewsBatch, body_of

_EXPORTABLE = ("cascade", "ova_cascade", "softmax")
_MOST_BYTES = 1.9e9  # of weights within the graph's own file, which can hold 2 GB


class _Graph(nn.Module):
    def __init__(self, encoder: Encoder, judge: Judge, names: list[str], top_k: int) -> None:
        super().__init__()
        self.encoder, self.method, self.calibrator = encoder, judge.method, judge.calibrator
        self.judge, self.names, self.top_k, self.lowered = judge, names, top_k, lower_case()
        self.acceptable = judge.calibrator.rule().acceptable

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given, judge = dict(zip(self.names, inputs, strict=True)), self.judge
        values, characters = given.get("features"), given.get("characters")
        if "input_ids" in given:
            values = _padded_on_the_right(given["input_ids"], given["attention_mask"])
            if characters is not None:  # where they are left out, one row of padding stands for all
                characters = characters[torch.arange(values.shape[0]) * (characters.sum() > 0)]
        features = self._features(values, characters)
        p = (self.method.label_logits(features) * self.calibrator.logit_scale).softmax(1)
        nodes = judge.methods_answers(features, p)
        recalled = torch.full_like(nodes, judge.root)
        if characters is not None and judge.memory.archive:
            recalled, agreement = judge.memory.archive.recall(
                hash_characters(characters, self.lowered), judge.root
            )
            p = judge.with_archive(p, recalled, agreement)
            nodes = torch.where(recalled != judge.root, recalled, nodes)
        top = judge.likeliest(p, recalled, self.acceptable, self.top_k) if self.top_k else ()
        return nodes, judge.confidence(self.calibrator.summed(p), nodes, recalled), *top

    def _features(self, values: Tensor | None, characters: Tensor | None) -> Tensor:
        encoder = self.encoder
        if not isinstance(encoder, Views):
            return encoder(values)
        if characters is None or not encoder.spelling:
            return encoder(ViewsBatch(values, []))
        grams = encoder.spelling.weigh_characters(characters[:, :MOST_CHARACTERS])
        features = encoder(ViewsBatch(values, [grams]))
        if values is None:
            return features
        return torch.where(characters[:, :1] > 0, features, encoder.without_spelling(features))


def _padded_on_the_right(ids: Tensor, mask: Tensor) -> Tensor:
    """As `TextEncoder.tokenize` gives them, on whichever side the caller's tokenizer pads."""
    tokens, width = torch.where(mask > 0, ids, -1), ids.shape[1]
    skipped = (mask.cumsum(1) == 0).sum(1, keepdim=True)
    places = torch.arange(width) + skipped
    return torch.where(places < width, tokens.gather(1, places.clamp_max(width - 1)), -1)


def export_onnx(encoder: Encoder, judge: Judge, file: Path, top_k: int) -> list[str]:
    """Write encoder, head, decoder and calibration, with the nodes as metadata. Gives notes on that."""
    if (name := method_key(judge.method)) not in _EXPORTABLE:
        raise ValueError(f"the method {name} cannot be exported; {', '.join(_EXPORTABLE)} can")
    if not find_spec("onnxscript"):
        raise ValueError("export needs the onnx extra: in a checkout, pip install '.[onnx]'")
    from onnxscript import ir

    tree, (inputs, axes) = judge.method.tree, _example_inputs(encoder, bool(judge.memory.archive))
    top_k = min(top_k, int((tree.labels != tree.root).sum()))
    graph = deepcopy(_Graph(encoder, judge, list(inputs), top_k)).cpu().eval()
    for head in graph.method.modules():
        if isinstance(head, CascadeHead):
            head.sum_paths_once()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["node", "confidence", *["top_nodes", "top_confidence"] * bool(top_k)],
            dynamic_shapes=(tuple(axes),),
            verbose=False,
        )
    assert program is not None
    model = program.model
    model.metadata_props.update(
        paths=json.dumps(tree.decode(torch.arange(len(tree)))), codes=json.dumps(tree.codes)
    )
    if isinstance(text := body_of(encoder), TextEncoder):
        lower = json.dumps(text.usage.lower_case)
        model.metadata_props.update(
            max_length=str(text.max_length), prompt=text.usage.prompt, lower_case=lower
        )
    if "characters" in inputs:
        model.metadata_props["max_characters"] = str(MOST_CHARACTERS)
    if {"characters", "input_ids"} <= inputs.keys():
        characters = model.graph.inputs[-1]
        characters.const_value = ir.tensor(np.zeros((1, 1), np.int64), name="characters")  # a default
        model.graph.register_initializer(characters)
    return _save(model, file)


def _save(model: Any, file: Path) -> list[str]:
    from onnxscript import ir

    if sum(value.const_value.nbytes for value in model.graph.initializers.values()) <= _MOST_BYTES:
        with atomic_file(file) as draft:
            ir.save(model, draft, format="protobuf")
        return []
    names = f"{file.name}.data", file.name
    try:
        with TemporaryDirectory(dir=file.parent, prefix=".") as drafts:
            ir.save(model, Path(drafts, file.name), format="protobuf", external_data=names[0])
            for name in names:
                Path(drafts, name).replace(file.with_name(name))
    except OSError as error:
        raise naming(file, error) from error
    return [f"The weights are too large for one file, so they are in {names[0]}; keep it beside {file.name}."]


def _example_inputs(encoder: Encoder, has_archive: bool) -> tuple[dict[str, Tensor], list[dict[int, str]]]:
    """The graph's inputs by name, and the names of their axes."""
    if isinstance(encoder, LinearEncoder) and encoder.options["dense"]:
        return {"features": torch.zeros(3, encoder.options["in_features"])}, [{0: "rows"}]
    if not isinstance(encoder, TextEncoder | Views) or getattr(encoder, "columns", None):
        raise ValueError(
            "a model of sparse features, of a text with other columns, or with an encoder of your own "
            "cannot be exported"
        )
    texts, inputs, axes = ["one", "two words and more", "three"], {}, []
    if text := body_of(encoder):
        tokens = text.tokenize(texts)
        inputs = {"input_ids": tokens.clamp_min(0), "attention_mask": (tokens >= 0).long()}
        axes = [{0: "rows", 1: "tokens"}] * 2
    if has_archive or getattr(encoder, "spelling", None):
        inputs["characters"] = code_points(texts)
        axes.append({0: "texts", 1: "characters"})
    return inputs, axes


def advice(encoder: Encoder, metrics: dict[str, float], has_archive: bool) -> list[str]:
    """What a caller of the graph must know, given the figures of the model's run."""
    notes, text = [], body_of(encoder)
    if isinstance(text, TextEncoder) and text.usage.prompt:
        notes.append(f"Put {text.usage.prompt!r} before each text that you tokenize.")
    if isinstance(text, TextEncoder) and text.usage.lower_case:
        notes.append("Put each text in lower case before you tokenize it.")
    if text and getattr(encoder, "spelling", None):
        cost = "answers are less accurate, most of all on misspelt texts"
        for split in ("held_out", "test"):
            if (without := metrics.get(f"{split}_without_spelling/tree_distance")) is not None:
                cost = (
                    f"the run's {split.replace('_', '-')} rows have a tree distance of {without:.3f} "
                    f"in place of {metrics[f'{split}/tree_distance']:.3f}, and typos cost more"
                )
        notes.append(
            "The input `characters` is optional: each text's code points, padded with 0. "
            f"With it the answers are those of `predict`. Without it {cost}. "
            "Nor is the archive then looked up."
        )
    elif text and has_archive:
        notes.append(
            "The input `characters` is optional: each text's code points, padded with 0. "
            "Without it the archive is not looked up."
        )
    return notes
