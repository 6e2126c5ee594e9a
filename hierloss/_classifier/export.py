"""A model as one ONNX graph."""

import json
import warnings
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hierloss._calibration.calibrator import Calibrator
from hierloss._classifier.answers import own_answers
from hierloss._classifier.parts import method_key
from hierloss._tables.atomic import atomic_file
from hierloss.encoders import Encoder, TextEncoder
from hierloss.encoders._numeric import LinearEncoder
from hierloss.encoders._spelling import MOST_CHARACTERS, code_points
from hierloss.encoders._views import Views, ViewsBatch, body_of
from hierloss.methods import Method

_EXPORTABLE = ("cascade", "ova_cascade", "softmax")


class _Graph(nn.Module):
    def __init__(self, encoder: Encoder, method: Method, calibrator: Calibrator, names: list[str]) -> None:
        super().__init__()
        self.encoder, self.method, self.calibrator, self.names = encoder, method, calibrator, names

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self._features(dict(zip(self.names, inputs, strict=True)))
        nodes = own_answers(self.method, self.calibrator, features)
        _, mass = self.calibrator.masses(self.method.label_logits(features))
        confidence = self.calibrator.platt_scaled(mass.gather(1, nodes[:, None])[:, 0])
        return nodes, torch.where(nodes > 0, confidence, torch.nan)

    def _features(self, inputs: dict[str, Tensor]) -> Tensor:
        encoder, values = self.encoder, inputs.get("features")
        if "input_ids" in inputs:
            values = torch.where(inputs["attention_mask"] > 0, inputs["input_ids"], -1)
        if not isinstance(encoder, Views):
            return encoder(values)
        if not encoder.spelling:
            return encoder(ViewsBatch(values, []))
        characters = inputs["characters"]
        if values is None:
            return encoder(ViewsBatch(None, [encoder.spelling.weigh_characters(characters)]))
        # Where the characters are left out, one row of padding stands for those of all rows.
        characters = characters[torch.arange(values.shape[0]) * (characters.sum() > 0)]
        features = encoder(ViewsBatch(values, [encoder.spelling.weigh_characters(characters)]))
        return torch.where(characters[:, :1] > 0, features, encoder.without_spelling(features))


def export_onnx(encoder: Encoder, method: Method, calibrator: Calibrator, file: Path) -> None:
    """Write encoder, head, decoder and calibration, with the nodes' paths and codes as metadata."""
    if (name := method_key(method)) not in _EXPORTABLE:
        raise ValueError(f"the method {name} cannot be exported; {', '.join(_EXPORTABLE)} can")
    if not find_spec("onnxscript"):
        raise ValueError("export needs the onnx extra: in a checkout, pip install '.[onnx]'")
    tree = method.tree
    metadata = {"paths": json.dumps(tree.decode(torch.arange(len(tree)))), "codes": json.dumps(tree.codes)}
    inputs, axes = _example_inputs(encoder)
    if isinstance(text := body_of(encoder), TextEncoder):
        metadata |= {"max_length": str(text.max_length), "prompt": text.usage.prompt}
        metadata["lower_case"] = json.dumps(text.usage.lower_case)
    if "characters" in inputs:
        metadata["max_characters"] = str(MOST_CHARACTERS)
    with atomic_file(file) as draft, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            deepcopy(_Graph(encoder, method, calibrator, list(inputs))).cpu().eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["node", "confidence"],
            dynamic_shapes=(tuple(axes),),
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props.update(metadata)
        graph = program.model_proto
        if {"characters", "input_ids"} <= inputs.keys():
            from onnx.numpy_helper import from_array

            graph.graph.initializer.append(from_array(np.zeros((1, 1), np.int64), "characters"))  # a default
        draft.write_bytes(graph.SerializeToString())


def _example_inputs(encoder: Encoder) -> tuple[dict[str, Tensor], list[dict[int, str]]]:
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
    if getattr(encoder, "spelling", None):
        inputs["characters"] = code_points(texts)
        axes.append({0: "texts", 1: "characters"})
    return inputs, axes


def advice(encoder: Encoder, metrics: dict[str, float]) -> list[str]:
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
            f"With it the answers are those of `predict`. Without it {cost}."
        )
    return notes
