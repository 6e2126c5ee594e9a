"""A model as one ONNX graph."""

import json
import warnings
from contextlib import suppress
from copy import deepcopy
from importlib.util import find_spec
from mmap import ACCESS_READ, mmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hierloss._classifier.decider import Decider
from hierloss._core.head import CascadeHead
from hierloss._tables.output import Output
from hierloss.encoders import Encoder
from hierloss.encoders._spelling import MOST_CHARACTERS, code_points
from hierloss.methods._keys import method_key

_EXPORTABLE = ("cascade", "ova_cascade", "softmax", "sets")
_MOST_BYTES = 1.9e9  # of weights within the graph's own file, which can hold 2 GB
_AXES = {"features": {0: "rows"}, "characters": {0: "texts", 1: "characters"}}  # the others are tokens


class _Graph(nn.Module):
    def __init__(self, encoder: Encoder, decider: Decider, names: list[str], top_k: int) -> None:
        super().__init__()
        self.encoder, self.parts = encoder, decider.modules()
        self.decider, self.names, self.top_k = decider, names, top_k

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        given = dict(zip(self.names, inputs, strict=True))
        if {"input_ids", "characters"} <= given.keys():  # left out, they are one row of padding for all
            rows = torch.arange(given["input_ids"].shape[0]) * (given["characters"].sum() > 0)
            given["characters"] = given["characters"][rows]
        features = self.encoder.onnx_features(given)
        return self.decider.onnx_outputs(features, given.get("characters"), self.top_k)


def is_export(file: Path) -> bool:
    """Whether a file has the metadata of `export_onnx`, as protobuf writes its keys."""
    with suppress(ValueError), file.open("rb") as raw, mmap(raw.fileno(), 0, access=ACCESS_READ) as content:
        return all(content.rfind(b"\n\x05%b\x12" % key) >= 0 for key in (b"paths", b"codes"))
    return False


def export_onnx(
    encoder: Encoder, decider: Decider, output: Output, top_k: int, metrics: dict[str, float]
) -> list[str]:
    """Write encoder, method and decider, with the nodes as metadata. Gives what a caller must know."""
    if (name := method_key(decider.method)) not in _EXPORTABLE:
        raise ValueError(f"the method {name} cannot be exported; {', '.join(_EXPORTABLE[:3])} can")
    if not find_spec("onnxscript"):
        raise ValueError("export needs the onnx extra: in a checkout, pip install '.[onnx]'")
    from onnxscript import ir

    if not (inputs := encoder.onnx_inputs()):
        raise ValueError(
            "a model of sparse features, of a text with other columns, or with an encoder of your own "
            "cannot be exported"
        )
    notes = _advice(encoder.onnx_metadata(), list(inputs), bool(decider.archive), metrics)
    if decider.archive:
        inputs["characters"] = code_points(["one", "two words and more", "three"])
    graph = deepcopy(_Graph(encoder, decider, list(inputs), top_k)).cpu().eval()
    for head in graph.parts.modules():
        if isinstance(head, CascadeHead):
            head.sum_paths_once()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(graph(*inputs.values())),
            dynamic_shapes=(tuple(_AXES.get(name, {0: "rows", 1: "tokens"}) for name in inputs),),
            verbose=False,
        )
    assert program is not None
    model, tree = program.model, decider.method.tree
    nodes = {"paths": json.dumps(tree.decode(torch.arange(len(tree)))), "codes": json.dumps(tree.codes)}
    model.metadata_props.update(nodes | encoder.onnx_metadata())
    if "characters" in inputs:
        model.metadata_props.setdefault("max_characters", str(MOST_CHARACTERS))  # which the archive reads
    if {"characters", "input_ids"} <= inputs.keys():
        characters = model.graph.inputs[-1]
        characters.const_value = ir.tensor(np.zeros((1, 1), np.int64), name="characters")  # a default
        model.graph.register_initializer(characters)
    return _save(model, output) + notes


def _save(model: Any, output: Output) -> list[str]:
    from onnxscript import ir

    if sum(value.const_value.nbytes for value in model.graph.initializers.values()) <= _MOST_BYTES:
        with output.draft() as draft:
            ir.save(model, draft, format="protobuf")
        return []
    file = output.path
    names = f"{file.name}.data", file.name
    Output(file.with_name(names[0]), output.origin).check(overwrite=file.exists())
    try:
        with TemporaryDirectory(dir=file.parent, prefix=".") as drafts:
            ir.save(model, Path(drafts, file.name), format="protobuf", external_data=names[0])
            for name in names:
                output.origin.restrict(Path(drafts, name))
                Path(drafts, name).replace(file.with_name(name))
    except OSError as error:
        raise output.failure(error) from error
    return [f"The weights are too large for one file, so they are in {names[0]}; keep it beside {file.name}."]


def _advice(
    metadata: dict[str, str], inputs: list[str], has_archive: bool, metrics: dict[str, float]
) -> list[str]:
    """`inputs` are those of the encoder, and `metrics` the figures of the model's run."""
    notes = []
    if prompt := metadata.get("prompt"):
        notes.append(f"Put {prompt!r} before each text that you tokenize.")
    if metadata.get("lower_case") == "true":
        notes.append("Put each text in lower case before you tokenize it.")
    if "input_ids" not in inputs or not (has_archive or "characters" in inputs):
        return notes
    note = "The input `characters` is optional: each text's code points, padded with 0."
    if "characters" in inputs:
        cost = "answers are less accurate, most of all on misspelt texts"
        for key, without in metrics.items():
            split, found, figure = key.partition("_without_spelling/")
            if found and figure.endswith("_distance"):
                cost = (
                    f"the run's {split.replace('_', '-')} rows have a {figure.replace('_', ' ')} of "
                    f"{without:.3f} in place of {metrics[f'{split}/{figure}']:.3f}, and typos cost more"
                )
        note += f" With it the answers are those of `predict`. Without it {cost}."
    return [*notes, note + " Without it the archive is not looked up." * has_archive]
