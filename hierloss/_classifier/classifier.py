"""A trained model."""

import json
import warnings
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from tqdm import tqdm

from hierloss._calibration.calibrator import HALVES, Calibrator
from hierloss._calibration.promise import Rule
from hierloss._classifier import parts
from hierloss._classifier.answers import Answers, answer, as_frame, in_batches, score
from hierloss._classifier.export import advice, export_onnx
from hierloss._classifier.folder import new_folder, open_folder
from hierloss._core.hierarchy import Hierarchy
from hierloss._data.corpus import UNCHECKED
from hierloss._data.records import Record
from hierloss._data.rows import Columns, as_names, count, given_inputs, read_rows
from hierloss._data.targets import encode_labels
from hierloss.encoders import Encoder
from hierloss.encoders._views import Views
from hierloss.methods import Method

CHUNK_ROWS = 4096  # rows that are embedded and answered at a time


class Classifier:
    """A trained and calibrated model, as `hierloss.fit` returns it and `Classifier.load` opens it.

    Attributes:
        encoder: The module from inputs to features.
        method: The module from features to nodes.
        metrics: The figures of the run that trained it, as in its metrics.json.
    """

    def __init__(
        self,
        _encoder: Encoder,
        _method: Method,
        _calibrator: Calibrator,
        _columns: Columns,
        _trained_on: Tensor,
    ) -> None:
        self.encoder, self.method, self.calibrator = _encoder.eval(), _method.eval(), _calibrator
        self.columns = _columns  # those of the training rows, which are the default for later tables
        self.trained_on = _trained_on  # hashes of the training inputs, which a later run must not test on
        self.metrics: dict[str, float] = {}

    @property
    def tree(self) -> Hierarchy:
        """The labels."""
        return self.method.tree

    def predict(
        self,
        texts: Any,
        *,
        precision: float | None = None,
        confidence_level: float = 0.9,
        min_level: int = 1,
        leaves_only: bool = False,
        top_k: int = 0,
    ) -> pd.DataFrame:
        """A row for each text: `prediction`, `level`, `confidence`, `review`, and `code` if there are codes.

        Args:
            texts: Strings, or a DataFrame with the training columns. A missing or empty text gets no
                answer. For a model of other inputs, a list, an array or a sparse matrix of those. A pandas
                index is kept.
            precision: Back answers off until this share of those not flagged for review is correct.
            confidence_level: How sure that promise is to hold.
            min_level: Flag shallower answers for review.
            leaves_only: Flag answers that are not leaves for review.
            top_k: Add the likeliest labels, as `top1`, `top1_confidence`, `top1_code` and so on.
        """
        if top_k < 0:
            raise ValueError(f"top-k must not be negative, got {top_k}")
        rule = self.calibrator.rule(precision, confidence_level, min_level, leaves_only)
        if not self.calibrator.evidence:
            warnings.warn(f"this model has seen no coded rows, so {UNCHECKED}", stacklevel=2)
        result = as_frame(self.tree, self._answer(given_inputs(texts, self.columns), rule, top_k), rule)
        return result.set_axis(texts.index) if isinstance(texts, pd.Series | pd.DataFrame) else result

    @torch.no_grad()
    def probabilities(self, texts: Any) -> np.ndarray:
        """`[rows, len(tree)]`: the probability that the truth is in each node's subtree.

        It takes what `predict` does. The root has 1, and a node has at least the sum of its children.
        An empty text has NaN below the root.
        """
        chunks = []
        for features, empty in self._features(given_inputs(texts, self.columns)):
            batches = in_batches(self.method, features)
            mass = torch.cat(
                [self.calibrator.probabilities(self.method.label_logits(x)).cpu() for (x,) in batches]
            )
            mass[empty], mass[:, 0] = torch.nan, 1
            chunks.append(mass.clamp_max(1))
        return torch.cat(chunks).numpy()

    def evaluate(
        self,
        table: Any,
        *,
        text: str | Sequence[str] | None = None,
        label: str | Sequence[str] | None = None,
        labels_file: str | PathLike[str] | None = None,
        precision: float | None = None,
        confidence_level: float = 0.9,
        min_level: int = 1,
        leaves_only: bool = False,
    ) -> dict[str, float]:
        """The figures of the answers to labelled rows, as `hierloss evaluate --json` prints them.

        Args:
            table: A file, a DataFrame or a pair `(inputs, labels)`.
            text: The input column or columns, if not as in training.
            label: The label column, or one for each level, if not as in training.
            labels_file: A table with the labels of a .npy file.
            precision: As for `predict`, and so are the others.
        """
        rule = self.calibrator.rule(precision, confidence_level, min_level, leaves_only)
        columns = self.columns._replace(
            inputs=as_names(text) if text else self.columns.inputs,
            label=as_names(label or self.columns.label),
        )
        rows = read_rows(table, columns, labels_file=labels_file)
        for note in rows.notes:
            warnings.warn(note, stacklevel=2)
        assert rows.labels is not None
        target = encode_labels(rows.labels, self.tree)
        answers = self._answer(rows.inputs, rule)
        if self.columns.partial_labels and not (full := torch.isin(target, self.tree.leaves)).all():
            if not full.any():
                raise ValueError(
                    f"{rows.table.file} has only partial labels, which no answer can be scored on"
                )
            warnings.warn(
                f"{int((~full).sum()):,} rows are left out, as their labels are partial", stacklevel=2
            )
            answers, target = Answers(*(column[full] for column in answers)), target[full]
        return score(self.tree, answers, target, rule)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a model folder. It appears whole or not at all, and replaces only an earlier model."""
        if not parts.method_key(self.method):
            raise ValueError(
                f"a model folder cannot hold a {type(self.method).__name__}: only built-in methods"
            )
        manifest = {
            "method": parts.describe_method(self.method),
            "encoder": parts.encoder_key(self.encoder),
            "columns": self.columns._asdict(),
            "metrics": self.metrics,
        }
        state = _together(self.method, self.calibrator).state_dict()
        rows = {
            key.removeprefix("calibrator."): state.pop(key)
            for key in list(state)
            if key.split(".")[1] in HALVES
        }
        with new_folder(Path(folder).expanduser(), manifest) as draft:
            (draft / "tree.json").write_text(json.dumps(self.tree.to_dict()))
            parts.save_tensors(state, draft / "method.safetensors")
            parts.save_tensors(rows | {"trained_on": self.trained_on}, draft / "rows.safetensors")
            parts.save_encoder(self.encoder, draft / "encoder")

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        *,
        device: torch.device | str | None = None,
        encoder: nn.Module | None = None,
    ) -> Self:
        """Open a model folder. No code of the folder's is run.

        Args:
            folder: What `save` or a run wrote.
            device: By default a CUDA GPU if there is one.
            encoder: For a model that was trained with a module of your own, such a module. A copy of it
                gets the saved weights.
        """
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if (kind := torch.device(device).type) in ("cuda", "mps") and not getattr(torch, kind).is_available():
            raise ValueError(f"there is no {kind.upper()} device; use the CPU")
        folder, manifest = open_folder(Path(folder).expanduser())
        tree = Hierarchy.from_dict(json.loads((folder / "tree.json").read_bytes()))
        method, calibrator = parts.rebuild_method(manifest["method"], tree), Calibrator(tree)
        rows = parts.load_tensors(folder / "rows.safetensors")
        trained_on = rows.pop("trained_on")
        rows["fingerprint"] = calibrator.get_buffer("fingerprint")  # which format 1 lacks
        state = {f"calibrator.{key}": value for key, value in rows.items()}
        state |= parts.load_tensors(folder / "method.safetensors")
        _together(method, calibrator).to(device).load_state_dict(state)
        encoder = parts.load_encoder(manifest["encoder"], folder / "encoder", encoder).to(device)
        kind = manifest["encoder"] if manifest["encoder"] in ("text", "own") else "numbers"  # for format 1
        model = cls(encoder, method, calibrator, Columns(**{"kind": kind} | manifest["columns"]), trained_on)
        model.metrics = manifest.get("metrics", {})
        return model

    def export(self, file: str | PathLike[str]) -> None:
        """Write an ONNX graph that gives `predict`'s nodes and confidences. It needs the `onnx` extra.

        It prints what a caller of the graph must know.
        """
        export_onnx(self.encoder, self.method, self.calibrator, Path(file).expanduser())
        for line in advice(self.encoder, self.metrics):
            print(line)

    def __repr__(self) -> str:
        method = parts.method_key(self.method) or type(self.method).__name__
        return (
            f"Classifier(encoder={parts.encoder_kind(self.encoder)!r}, method={method!r}, tree={self.tree!r})"
        )

    def _answer(self, inputs: Any, rule: Rule, top_k: int = 0) -> Answers:
        chunks = []
        for features, empty in self._features(inputs):
            chunks.append(answer(self.method, self.calibrator, features, rule, top_k))
            for column in chunks[-1]:
                column[empty] = torch.nan if column.is_floating_point() else 0
        return Answers(*map(torch.cat, zip(*chunks, strict=True)))

    def _warn_of_unused_columns(self, inputs: Any) -> None:
        """A few rows may well lack a value. If many all do, the column is probably written another way."""
        if not (isinstance(self.encoder, Views) and self.encoder.columns):
            return
        if len(records := [row for row in inputs if isinstance(row, Record)]) >= 20:
            for name, known in zip(
                self.columns.others, self.encoder.columns.ever_known(records), strict=True
            ):
                if not known:
                    message = f"every value of {name!r} is missing or was not trained on, so it adds nothing"
                    warnings.warn(message, stacklevel=1)

    def _features(self, inputs: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """The features of consecutive chunks, at least one, and the mask of the empty texts in each."""
        rows, has_texts = count(inputs), self.columns.kind == "text"
        if not rows:
            yield torch.zeros(0, self.method.in_features), torch.zeros(0, dtype=torch.bool)
        self._warn_of_unused_columns(inputs)
        quiet = None if rows > CHUNK_ROWS else True  # None: shown on a terminal
        for start in tqdm(
            range(0, rows, CHUNK_ROWS), "Coding", unit_scale=CHUNK_ROWS, leave=False, disable=quiet
        ):
            chunk = inputs[start : start + CHUNK_ROWS]
            yield (
                self.encoder.embed(chunk),
                torch.tensor([not x for x in chunk] if has_texts else [False] * count(chunk)),
            )


def _together(method: Method, calibrator: Calibrator) -> nn.Module:
    return nn.ModuleDict({"method": method, "calibrator": calibrator})
