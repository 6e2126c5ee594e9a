"""A trained model."""

import json
import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hierloss._calibration.calibrator import HALVES, Calibrator
from hierloss._classifier import parts
from hierloss._classifier.answers import score
from hierloss._classifier.calibrating import check_unseen, recalibrated
from hierloss._classifier.cases import Reason
from hierloss._classifier.export import advice, export_onnx
from hierloss._classifier.folder import columns_of, new_folder, open_folder
from hierloss._classifier.job import Job
from hierloss._classifier.memory import Memory
from hierloss._core.hierarchy import Hierarchy, full_labels
from hierloss._data.columns import Columns, as_names
from hierloss._data.rows import Rows, given_inputs, read_rows
from hierloss._data.splits import row_keys, were_trained_on
from hierloss._data.targets import encode_labels
from hierloss._settings import check_answer_options
from hierloss.encoders import Encoder
from hierloss.methods import Method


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
        _memory: Memory,
    ) -> None:
        self.encoder, self.method, self.calibrator = _encoder.eval(), _method.eval(), _calibrator
        self.columns = _columns  # those of the training rows, which are the default for later tables
        self.trained_on = _trained_on  # hashes of the training inputs, which a later run must not test on
        self.memory = _memory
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
        within: Any = None,
        non_answers: Sequence[str] = (),
        reason: bool = False,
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
            within: Keep each row's answer at or under a node: a column of the DataFrame, or a label for
                each row. An empty one leaves its row free.
            non_answers: Texts to flag, such as `"n/a"`, beside those that were listed for training.
            reason: Add the column `reason`: why a row is flagged, or what decided it.
        """
        job = Job(
            self,
            precision=precision,
            confidence_level=confidence_level,
            min_level=min_level,
            leaves_only=leaves_only,
            top_k=top_k,
            non_answers=non_answers,
            uses_within=within is not None,
        )
        result = job.frame(
            job.answer(given_inputs(texts, self.columns), job.within_nodes(texts, within)), reason=reason
        )
        return result.set_axis(texts.index) if isinstance(texts, pd.Series | pd.DataFrame) else result

    def probabilities(self, texts: Any) -> np.ndarray:
        """`[rows, len(tree)]`: the probability that the truth is in each node's subtree.

        It takes what `predict` does. The root has 1, and a node has at least the sum of its children.
        An empty text has NaN below the root.
        """
        chunks, job = [], Job(self)
        for cases in job.cases(given_inputs(texts, self.columns)):
            mass = torch.cat([beliefs.mass.cpu() for beliefs in job.judge.beliefs(cases)])
            mass[cases.doubt == Reason.NO_TEXT], mass[:, self.tree.root] = torch.nan, 1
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
        within: Any = None,
        non_answers: Sequence[str] = (),
    ) -> dict[str, float]:
        """The figures of the answers to labelled rows, as `hierloss evaluate --json` prints them.

        Args:
            table: A file, a DataFrame or a pair `(inputs, labels)`. Of a review workbook, only the
                audit sample counts.
            text: The input column or columns, if not as in training.
            label: The label column, or one for each level, if not as in training.
            labels_file: A table with the labels of a .npy file.
            precision: As for `predict`, and so are the others.
        """
        job = Job(
            self,
            precision=precision,
            confidence_level=confidence_level,
            min_level=min_level,
            leaves_only=leaves_only,
            non_answers=non_answers,
            uses_within=within is not None,
        )
        rows, target, nodes = self._labelled(job, table, text, label, labels_file, within)
        return score(self.tree, job.answer(rows.inputs, nodes), target)

    def calibrate(
        self,
        table: Any,
        *,
        text: str | Sequence[str] | None = None,
        label: str | Sequence[str] | None = None,
        labels_file: str | PathLike[str] | None = None,
        within: Any = None,
    ) -> "Classifier":
        """A copy whose confidences and promise of precision rest on audited rows. Nothing is trained.

        The rows must be a random sample of those to be coded. With `within`, the promise is for that use.
        The arguments are as for `evaluate`.
        """
        job, is_text = Job(self), self.columns.kind == "text"
        rows, target, nodes = self._labelled(job, table, text, label, labels_file, within)
        if not (is_label := torch.isin(target, self.tree.labels)).any():
            raise ValueError(
                f"no label of {rows.table.file} is one that the model gives; all are inner nodes"
            )
        if not is_label.all():
            warnings.warn(f"{int((~is_label).sum()):,} rows have an inner node as their label", stacklevel=2)
        seen = were_trained_on(rows.inputs, row_keys(rows.inputs, as_text=is_text), self.trained_on)
        cases = job.all_cases(rows.inputs, nodes)._replace(target=target)
        check_unseen(seen | (cases.recalled != self.tree.root), rows.table.file)
        judge = recalibrated(job.judge, cases, of_texts=is_text, uses_within=within is not None)
        model = Classifier(
            self.encoder, judge.method, judge.calibrator, self.columns, self.trained_on, judge.memory
        )
        model.metrics = dict(self.metrics)
        return model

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
        state, rows = self._tensors()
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
        method = parts.rebuild_method(manifest["method"], json.loads((folder / "tree.json").read_bytes()))
        state, rows = (parts.load_tensors(folder / f"{name}.safetensors") for name in ("method", "rows"))
        encoder = parts.load_encoder(manifest["encoder"], folder / "encoder", encoder).to(device)
        if (columns := columns_of(manifest)).sets:
            from hierloss._classifier.sets import SetCalibration, SetClassifier

            method.to(device).load_state_dict(state)
            calibration = SetCalibration(*(rows[name] for name in SetCalibration._fields))
            model: Any = SetClassifier(
                encoder, method, calibration, columns, rows["trained_on"], Memory.from_state(rows)
            )
        else:
            calibrator = Calibrator(method.tree)
            state |= {f"calibrator.{key}": value for key, value in rows.items() if key.startswith(HALVES)}
            state.setdefault("calibrator.fingerprint", calibrator.get_buffer("fingerprint"))  # for format 1
            _together(method, calibrator).to(device).load_state_dict(state)
            model = cls(encoder, method, calibrator, columns, rows["trained_on"], Memory.from_state(rows))
        model.metrics = manifest.get("metrics", {})
        return model

    def export(self, file: str | PathLike[str], *, top_k: int = 0) -> None:
        """Write an ONNX graph that gives `predict`'s nodes and confidences. It needs the `onnx` extra.

        With `top_k` it also gives that many of the likeliest labels. It prints what a caller must know.
        """
        check_answer_options(None, 0.9, top_k)
        notes = export_onnx(self.encoder, Job(self).judge, Path(file).expanduser(), top_k)
        for line in notes + advice(self.encoder, self.metrics, bool(self.memory.archive)):
            print(line)

    def __repr__(self) -> str:
        method = parts.method_key(self.method) or type(self.method).__name__
        return (
            f"Classifier(encoder={parts.encoder_kind(self.encoder)!r}, method={method!r}, tree={self.tree!r})"
        )

    def _tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The content of method.safetensors, and that of rows.safetensors."""
        state = _together(self.method, self.calibrator).state_dict()
        of_rows = [key for key in state if key.split(".")[1] in HALVES]
        rows = {key.removeprefix("calibrator."): state.pop(key) for key in of_rows}
        return state, rows | self.memory.state()

    def _read(self, table: Any, text: Any, label: Any, labels_file: Any, also: Sequence[str] = ()) -> Rows:
        """Labelled rows that can stand for new ones. What was guessed about them is a warning."""
        columns = self.columns._replace(
            inputs=as_names(text) if text else self.columns.inputs,
            label=as_names(label or self.columns.label),
        )
        rows = read_rows(table, columns, labels_file=labels_file, also=also).sample()
        for note in rows.notes:
            warnings.warn(note, stacklevel=4)
        return rows

    def _labelled(
        self, job: Job, table: Any, text: Any, label: Any, labels_file: Any, within: Any
    ) -> tuple[Rows, Tensor, Tensor | None]:
        """The rows that an answer can be scored on, their labels, and their nodes of `within`."""
        rows = self._read(table, text, label, labels_file, [within] * isinstance(within, str))
        assert rows.labels is not None
        target, nodes = encode_labels(rows.labels, self.tree), job.within_nodes(rows.table, within)
        if self.columns.partial_labels and not (full := torch.isin(target, full_labels(self.tree))).all():
            if not full.any():
                raise ValueError(
                    f"{rows.table.file} has only partial labels, which no answer can be scored on"
                )
            warnings.warn(
                f"{int((~full).sum()):,} rows are left out, as their labels are partial", stacklevel=3
            )
            return rows.take(np.flatnonzero(full)), target[full], None if nodes is None else nodes[full]
        return rows, target, nodes


def _together(method: Method, calibrator: Calibrator) -> nn.Module:
    return nn.ModuleDict({"method": method, "calibrator": calibrator})
