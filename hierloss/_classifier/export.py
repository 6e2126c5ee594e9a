"""A model as one ONNX graph."""

import json
import warnings
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from hierloss._calibration.calibrator import Calibrator
from hierloss._classifier.parts import method_key
from hierloss._tables.atomic import atomic_file
from hierloss.encoders import Encoder, TextEncoder
from hierloss.encoders._numeric import LinearEncoder
from hierloss.methods import Method

_EXPORTABLE = ("cascade", "ova_cascade", "softmax")


class _Graph(nn.Module):
    def __init__(self, encoder: Encoder, method: Method, calibrator: Calibrator) -> None:
        super().__init__()
        self.encoder, self.method, self.calibrator = encoder, method, calibrator

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        values, *mask = inputs
        features = self.encoder(torch.where(mask[0] > 0, values, -1) if mask else values)
        nodes = self.method.predict(features)
        _, mass = self.calibrator.masses(self.method.label_logits(features))
        confidence = self.calibrator.platt_scaled(mass.gather(1, nodes[:, None])[:, 0])
        return nodes, torch.where(nodes > 0, confidence, torch.nan)


def export_onnx(encoder: Encoder, method: Method, calibrator: Calibrator, file: Path) -> None:
    """Write encoder, head, decoder and calibration, with the nodes' paths and codes as metadata."""
    if (name := method_key(method)) not in _EXPORTABLE:
        raise ValueError(f"the method {name} cannot be exported; {', '.join(_EXPORTABLE)} can")
    if not find_spec("onnxscript"):
        raise ValueError("export needs the onnx extra: in a checkout, pip install '.[onnx]'")
    tree = method.tree
    metadata = {"paths": json.dumps(tree.decode(torch.arange(len(tree)))), "codes": json.dumps(tree.codes)}
    if isinstance(encoder, TextEncoder):
        tokens = encoder.tokenize(["one", "two words and more", "three"])
        inputs = {"input_ids": tokens.clamp_min(0), "attention_mask": (tokens >= 0).long()}
        axes = {0: "rows", 1: "tokens"}
        metadata["max_length"] = str(encoder.max_length)
    elif isinstance(encoder, LinearEncoder) and encoder.options["dense"]:
        inputs, axes = {"features": torch.zeros(3, encoder.options["in_features"])}, {0: "rows"}
    else:
        raise ValueError("a model of sparse features, or with an encoder of your own, cannot be exported")
    with atomic_file(file) as draft, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            deepcopy(_Graph(encoder, method, calibrator)).cpu().eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["node", "confidence"],
            dynamic_shapes=(tuple(axes for _ in inputs),),
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props.update(metadata)
        draft.write_bytes(program.model_proto.SerializeToString())
