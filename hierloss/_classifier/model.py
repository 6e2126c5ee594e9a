"""Everything that a trained model consists of, and its saved form."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from hierloss._calibration.calibrator import Calibrator, is_correct
from hierloss._calibration.promise import Chains, Evidence
from hierloss._classifier.folder import new_folder, open_folder
from hierloss._classifier.parts import class_of, describe_method, key_of, rebuild_method
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss.encoders import _ENCODERS, TextEncoder
from hierloss.encoders._encoder import Encoder
from hierloss.methods import Method

Rows = tuple[Tensor, Tensor]  # features and target
_HALVES = ("guide", "held_out")


class Columns(NamedTuple):
    """The columns of the training files, which are the default for later files."""

    inputs: list[str] | None
    label: list[str]


class Answers(NamedTuple):
    """A node for each row and its confidence, NaN for the root; the same for the k likeliest labels."""

    nodes: Tensor
    confidence: Tensor
    top_nodes: Tensor
    top_confidence: Tensor


@dataclass
class Model:
    """An encoder, a method and its calibration, with the two halves of the validation rows as evidence."""

    encoder: Encoder
    method: Method
    calibrator: Calibrator
    guide: Evidence
    held_out: Evidence
    columns: Columns
    trained_on: Tensor  # checksums of the training rows, which a later run must not validate on

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        encoder: Encoder,
        method: Method,
        tuning: Rows,
        held_out: Rows,
        columns: Columns,
        trained_on: Tensor,
    ) -> Self:
        """Tune and calibrate a trained method on one half of the validation rows, and observe the other."""
        calibrator = Calibrator(method.tree).to(_device(method))
        method.eval().tune(in_batches(method, *tuning))
        calibrator.fit(method.label_logits, method.predict, in_batches(method, *tuning))
        evidence = [observe(method, calibrator, rows) for rows in (tuning, held_out)]
        return cls(encoder.eval(), method, calibrator, evidence[0], evidence[1], columns, trained_on)

    @property
    def tree(self) -> Hierarchy:
        return self.method.tree

    @property
    def reads_text(self) -> bool:
        return isinstance(self.encoder, TextEncoder)

    @torch.no_grad()
    def answer(
        self, features: Tensor, *, cut: float | None = None, top_k: int = 0, among: Tensor | None = None
    ) -> Answers:
        """The method's own answers or, with a `cut`, those backed off to that probability.

        The `top_k` labels are from the nodes that the mask `among` allows; by default all but the root.
        """
        labels = tables_of(self.tree).labels
        candidates = (labels > 0 if among is None else among[labels]).nonzero()[:, 0].to(_device(self.method))
        labels = labels.to(candidates.device)[candidates]
        parts = []
        for batch in features.split(_batch_rows(self.tree)):
            batch = batch.to(_device(self.method))
            p, mass = self.calibrator(self.method.label_logits(batch))
            nodes = self.method.predict(batch) if cut is None else self.calibrator.chains(p, mass).answer(cut)
            confidence = self.calibrator.confidence(mass.gather(1, nodes[:, None])[:, 0])
            top = p[:, candidates].topk(min(top_k, len(labels)))
            part = (
                nodes,
                confidence.masked_fill(nodes == 0, torch.nan),
                labels[top.indices],
                self._shares(top.values),
            )
            parts.append([column.cpu() for column in part])
        return Answers(*map(torch.cat, zip(*parts, strict=True)))

    def _shares(self, probabilities: Tensor) -> Tensor:
        """Confidences of labels, which exclude each other and so must not add up to more than 1."""
        confidence = self.calibrator.confidence(probabilities)
        room = 1 - (confidence.cumsum(1) - confidence)
        return torch.minimum(confidence, room).clamp_min(0)

    def save(self, folder: Path) -> None:
        manifest = {
            "method": describe_method(self.method),
            "encoder": key_of(self.encoder, _ENCODERS),
            "columns": self.columns._asdict(),
        }
        if manifest["method"]["name"] is None:  # type: ignore[index]
            raise ValueError(
                f"a model folder cannot hold a {type(self.method).__name__}: only built-in methods"
            )
        halves = zip(_HALVES, (self.guide, self.held_out), strict=True)
        evidence = {f"{half}.{k}": v for half, rows in halves for k, v in rows._asdict().items()}
        with new_folder(folder, manifest) as draft:
            (draft / "tree.json").write_text(json.dumps(self.tree.to_dict()))
            _save_tensors(_deciders(self.method, self.calibrator).state_dict(), draft / "method.safetensors")
            _save_tensors(evidence | {"trained_on": self.trained_on}, draft / "rows.safetensors")
            (draft / "encoder").mkdir()
            self.encoder._save(draft / "encoder")

    @classmethod
    def load(cls, folder: Path, device: torch.device | str | None = "cpu") -> Self:
        """Open a model folder; on no `device` means on a GPU if there is one."""
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if torch.device(device).type == "cuda" and not torch.cuda.is_available():
            raise ValueError("there is no CUDA device; use the CPU")
        folder, manifest = open_folder(folder)
        tree = Hierarchy.from_dict(json.loads((folder / "tree.json").read_bytes()))
        method, calibrator = rebuild_method(manifest["method"], tree), Calibrator(tree)
        _deciders(method, calibrator).to(device).eval().load_state_dict(
            load_file(folder / "method.safetensors")
        )
        encoder = class_of(manifest["encoder"], _ENCODERS)._load(folder / "encoder").to(device).eval()
        saved = load_file(folder / "rows.safetensors")
        guide, held_out = (Evidence(*(saved[f"{half}.{k}"] for k in Evidence._fields)) for half in _HALVES)
        return cls(
            encoder, method, calibrator, guide, held_out, Columns(**manifest["columns"]), saved["trained_on"]
        )

    @staticmethod
    def read_trained_on(folder: Path) -> Tensor:
        """A saved model's `trained_on`, without loading its encoder."""
        return load_file(open_folder(folder)[0] / "rows.safetensors")["trained_on"]


@torch.no_grad()
def observe(method: Method, calibrator: Calibrator, rows: Rows) -> Evidence:
    """The back-off chains of labelled rows, and where they are correct."""
    parts = []
    for features, target in in_batches(method, *rows):
        chains: Chains = calibrator.chains(*calibrator(method.label_logits(features)))
        parts.append([*chains, is_correct(method.tree, chains.nodes, target[:, None])])
    return Evidence(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


def in_batches(method: Method, features: Tensor, target: Tensor) -> Sequence[Rows]:
    """The rows on the method's device, in batches whose scores take little memory."""
    rows, device = _batch_rows(method.tree), _device(method)
    return list(zip(features.to(device).split(rows), target.to(device).split(rows), strict=True))


def _batch_rows(tree: Hierarchy) -> int:
    return min(1024, max(16, 2**24 // tree.num_scores))


def _device(method: Method) -> torch.device:
    return method.get_buffer("fingerprint").device


def _deciders(method: Method, calibrator: Calibrator) -> nn.Module:
    return nn.ModuleDict({"method": method, "calibrator": calibrator})


def _save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
