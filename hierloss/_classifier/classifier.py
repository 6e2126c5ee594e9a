"""A trained model."""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from hierloss._calibration.calibrator import is_correct
from hierloss._classifier.audit import measure, measure_workbook
from hierloss._classifier.card import model_card
from hierloss._classifier.cases import Answers, Cases, Reason, cases_of
from hierloss._classifier.decider import Decider
from hierloss._classifier.folder import CARD, MANIFEST, new_folder, open_folder, output_folder, saved_columns
from hierloss._classifier.tasks import RANKED, task_of
from hierloss._core.hierarchy import full_labels
from hierloss._core.tensors import concatenated, to_cpu
from hierloss._data.columns import Columns, as_names
from hierloss._data.inputs import Texts, count
from hierloss._data.labels import Labels, read_labels
from hierloss._data.rows import Rows, as_frame, given_inputs, given_labels, read_rows
from hierloss._data.splits import row_keys, were_trained_on
from hierloss._data.targets import LabelReader, encode_labels
from hierloss._settings import AnswerOptions
from hierloss._tables.output import Origin, output_file
from hierloss._tables.table import Table
from hierloss._upgrade import upgraded_state
from hierloss.encoders import Encoder
from hierloss.encoders._encoder import device_of, load_tensors, progress, save_tensors
from hierloss.encoders._own import encoder_key, encoder_kind, load_encoder, save_encoder
from hierloss.methods._keys import describe_method, method_key, rebuild_method

CHUNK_ROWS = 4096  # rows that are embedded and answered at a time


class Classifier:
    """A trained and calibrated model, as `hierloss.fit` returns it and `Classifier.load` opens it.

    It gives each row one node of a tree or, after a run with `label_sep` or `graph`, a set of nodes.

    Attributes:
        encoder: The module from inputs to features.
        metrics: The figures of the run that trained it, as in its metrics.json.
    """

    def __init__(self, _encoder: Encoder, _decider: Decider, _columns: Columns, _trained_on: Tensor) -> None:
        self.encoder, self.decider, self.task = _encoder.eval(), _decider, task_of(_decider.method.tree)
        self.columns = _columns  # those of the training rows, which are the default for later tables
        self.trained_on = _trained_on  # hashes of the training inputs, which a later run must not test on
        self.metrics: dict[str, float] = {}
        self.origin = Origin()  # the files that it was made from, which its own may not replace
        self._opened_from: Path | None = None
        self._is_calibrated_copy = False
        self.method.eval()

    @property
    def method(self) -> Any:
        """The module from features to nodes."""
        return self.decider.method

    @property
    def tree(self) -> Any:
        """The labels: a `Hierarchy`, or for sets a `LabelGraph`."""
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

        For sets there is no `level`, and the other cells list the most specific nodes, the likeliest first.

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
        options = AnswerOptions(
            precision=precision,
            confidence_level=confidence_level,
            min_level=min_level,
            leaves_only=leaves_only,
            top_k=top_k,
            non_answers=non_answers,
            uses_within=within is not None,
        )
        self.decider.check(options)
        table = as_frame(texts) if hasattr(texts, "to_pandas") else texts
        answers = self.answer(given_inputs(table, self.columns), options, self.within_nodes(table, within))
        result = self.frame(answers, reason=reason)
        return result.set_axis(texts.index) if isinstance(texts, pd.Series | pd.DataFrame) else result

    def probabilities(self, texts: Any) -> np.ndarray:
        """`[rows, len(tree)]`: the probability that the truth is in each node's subtree.

        It takes what `predict` does. The root has 1, and in a tree a node has at least the sum of its
        children. For sets it is the probability that the node is in the set. An empty text has NaN below the
        root.
        """
        chunks = []
        for cases in self._cases(given_inputs(texts, self.columns)):
            p = self.decider.probabilities(cases)
            p[cases.doubt == Reason.NO_TEXT] = torch.nan
            p[:, self.tree.root] = 1
            chunks.append(p)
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
        options = AnswerOptions(
            precision=precision,
            confidence_level=confidence_level,
            min_level=min_level,
            leaves_only=leaves_only,
            top_k=RANKED,
            non_answers=non_answers,
            uses_within=within is not None,
        )
        self.decider.check(options)
        rows, target, nodes = self._labelled(
            self._read(table, text, label, labels_file, within).sample(), within
        )
        parts, ranking = [], torch.tensor(0)
        for cases, truth in zip(
            self._cases(rows.inputs, nodes, non_answers), target.split(CHUNK_ROWS), strict=True
        ):
            parts.append(self.decider.answer(cases, options))
            ranking = ranking + self.decider.tally_ranking(cases._replace(target=truth))
        return self.task.score(Answers.joined(parts), target, ranking)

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
        if self.columns.sets:
            AnswerOptions(uses_within=within is not None).check_for_sets()
        lines = self._read(table, text, label, labels_file, within)
        rows, target, nodes = self._labelled(lines.sample(whole=True), within)
        is_text, is_workbook = self.columns.kind == "text", lines.audits is not None
        cases = self.all_cases(rows.inputs, nodes)._replace(target=target)
        cases = cases.clustered(torch.tensor(rows.table.lines))  # a workbook's line is one decision
        seen = were_trained_on(rows.inputs, row_keys(rows.inputs, as_text=is_text), self.trained_on)
        seen |= torch.isin(row_keys(lines.months(), as_text=True), self.trained_on).any()
        _check_unseen(
            seen | (cases.recalled != self.tree.root), rows.table.file, is_random=bool(lines.months())
        )
        decider = self.decider.audited(cases, of_texts=is_text, uses_within=within is not None)
        if is_workbook and not self.columns.sets:
            assert lines.labels is not None
            target = encode_labels(lines.labels, self.tree)
            decider = decider.reviewed(lines.inputs, target, measure_workbook(lines, target, self.tree))
        elif not self.columns.sets:
            answers = Answers.joined([self.decider.answer(cases, AnswerOptions())])
            kinds = (answers.reason == Reason.ARCHIVE).long().masked_fill(answers.reason > Reason.ARCHIVE, -1)
            measured = measure(kinds, is_correct(self.tree, answers.nodes, target), cases.cluster)
            decider = replace(decider, measured=measured)
        model = Classifier(self.encoder, decider, self.columns, self.trained_on)
        model.metrics, model._is_calibrated_copy = dict(self.metrics), True
        model.origin = self.origin.including(rows.table.file, labels_file)
        return model

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write a model folder with its model card. It appears whole, and replaces only an earlier model.

        What `calibrate` gave replaces one only with `overwrite`, and never the one that it was made from.
        """
        inputs = tuple(file for file in self.origin.files if self._opened_from not in (file, *file.parents))
        output = output_folder(
            Path(folder).expanduser(),
            replace(self.origin, files=inputs),
            overwrite=overwrite or not self._is_calibrated_copy,
        )
        manifest = {
            "method": describe_method(self.method),
            "encoder": encoder_key(self.encoder),
            "columns": self.columns._asdict(),
            "metrics": self.metrics,
        }
        rows = self.decider.state() | {"trained_on": self.trained_on}
        weights = {key: rows.pop(key) for key in list(rows) if key.startswith(("method.", "calibrator."))}
        card = model_card(self.encoder, self.decider, self.columns, self.metrics, len(self.trained_on))
        with new_folder(output, manifest) as draft:
            (draft / "tree.json").write_text(json.dumps(self.tree.to_dict()))
            (draft / CARD).write_text(card, encoding="utf-8")
            save_tensors(weights, draft / "method.safetensors")
            save_tensors(rows, draft / "rows.safetensors")
            save_encoder(self.encoder, draft / "encoder")

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        *,
        device: torch.device | str | None = None,
        encoder: nn.Module | None = None,
        method: Any = None,
    ) -> Self:
        """Open a model folder. No code of the folder's is run.

        Args:
            folder: What `save` or a run wrote.
            device: By default a CUDA GPU if there is one.
            encoder: For a model that was trained with a module of your own, such a module. A copy of it
                gets the saved weights.
            method: For a model that was trained with a method of your own, its class, which is built with
                the saved options; or such a method, of which a copy gets the saved weights.
        """
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if (kind := torch.device(device).type) in ("cuda", "mps") and not getattr(torch, kind).is_available():
            raise ValueError(f"there is no {kind.upper()} device; use the CPU")
        folder, manifest = open_folder(Path(folder).expanduser())
        method = rebuild_method(manifest["method"], json.loads((folder / "tree.json").read_bytes()), method)
        state = load_tensors(folder / "method.safetensors") | load_tensors(folder / "rows.safetensors")
        state = upgraded_state(state, method.tree, manifest["format"])
        try:
            decider = task_of(method.tree).decider.from_state(method, state)
        except RuntimeError as error:
            raise ValueError(
                f"the saved weights do not fit this method; build it as for training. {error}"
            ) from None
        decider.modules().to(device)
        encoder = load_encoder(manifest["encoder"], folder / "encoder", encoder).to(device)
        model = cls(encoder, decider, saved_columns(manifest), state["trained_on"])
        model.metrics = manifest["metrics"]
        model.origin, model._opened_from = Origin().including(folder), folder.resolve()
        return model

    @classmethod
    def from_pretrained(
        cls,
        name: str | PathLike[str],
        *,
        revision: str | None = None,
        token: str | None = None,
        **options: Any,
    ) -> Self:
        """Open a model on the Hugging Face Hub, or a folder. No code of the model's is run.

        Args:
            name: Such as `"owner/model"`: a repository that holds a model folder's files.
            revision: A branch, tag or commit.
            token: For a private repository, if you are not logged in.
            **options: Those of `load`.
        """
        if isinstance(name, PathLike) or Path(name).expanduser().is_dir():
            return cls.load(name, **options)
        import huggingface_hub as hub

        try:
            manifest = hub.hf_hub_download(name, MANIFEST, revision=revision, token=token)
            files = [MANIFEST, *json.loads(Path(manifest).read_bytes())["files"]]
            folder = hub.snapshot_download(name, revision=revision, token=token, allow_patterns=files)
        except Exception as error:  # which kind depends on the library's version and on the network
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(f"{name!r} is no folder, and no hierloss model on the hub ({reason})") from error
        return cls.load(folder, **options)

    def export(self, file: str | PathLike[str], *, top_k: int = 0, overwrite: bool = False) -> None:
        """Write an ONNX graph that gives `predict`'s answers and confidences. It needs the `onnx` extra.

        With `top_k` it also gives that many of the likeliest labels. It prints what a caller must know.
        It replaces an earlier export, and another file only with `overwrite`.
        """
        from hierloss._classifier.export import export_onnx, is_export

        AnswerOptions(top_k=top_k)
        output = output_file(file, self.origin, (), overwrite=overwrite, is_own=is_export)
        for line in export_onnx(self.encoder, self.decider, output, top_k, self.metrics):
            print(line)

    def __repr__(self) -> str:
        parts = f"encoder={encoder_kind(self.encoder)!r}, method={method_key(self.method)!r}"
        return f"Classifier({parts}, tree={self.tree!r})"

    # The steps of `predict`, for the package's own use

    def answer(
        self,
        inputs: Any,
        options: AnswerOptions,
        within: Tensor | None = None,
        *,
        probabilities: bool = False,
        recall: bool = True,
    ) -> Answers:
        """The answers to inputs that have been read. Without `recall` the archive is left out."""
        chunks = self._cases(inputs, within, options.non_answers, recall=recall)
        return Answers.joined([self.decider.answer(x, options, probabilities=probabilities) for x in chunks])

    def frame(self, answers: Answers, *, reason: bool = False) -> pd.DataFrame:
        return self.task.frame(answers, reason=reason, label_sep=self.columns.label_sep)

    def all_cases(self, inputs: Any, within: Tensor | None = None, *, recall: bool = True) -> Cases:
        """The cases of all rows in one piece, on the CPU."""
        return concatenated([Cases(*to_cpu(chunk)) for chunk in self._cases(inputs, within, recall=recall)])

    def within_nodes(self, table: Any, within: Any) -> Tensor | None:
        """The nodes that `within` names: a column of the table, or a label a row; the root for none."""
        if within is None:
            return None
        if isinstance(within, str) and isinstance(table, Table):
            labels: Labels = read_labels(table, [within], self.columns.sep)
        elif not isinstance(within, str) or (isinstance(table, pd.DataFrame) and within in table):
            labels = given_labels(
                table[within] if isinstance(within, str) else within, "within", self.columns.sep
            )
        else:
            raise ValueError(
                f"within is {within!r}; name a column of a DataFrame, or give a label for each row"
            )
        filled = np.array([label not in ("", ()) for label in labels.distinct], bool)[labels.index]
        nodes = torch.full((len(labels),), self.tree.root)
        nodes[filled] = encode_labels(labels.take(np.flatnonzero(filled)), self.tree)
        return nodes

    def _cases(
        self,
        inputs: Any,
        within: Tensor | None = None,
        non_answers: str | Sequence[str] = (),
        *,
        recall: bool = True,
    ) -> Iterator[Cases]:
        """Consecutive chunks, at least one, with their features on the device."""
        rows = count(inputs)
        if within is not None and len(within) != rows:
            raise ValueError(f"within has {len(within):,} labels for {rows:,} rows")
        listed = [non_answers] if isinstance(non_answers, str) else non_answers
        columns = self.columns._replace(non_answers=[*self.columns.non_answers, *listed])
        self._warn_of_unused_columns(inputs)
        with progress("Coding", rows, shown=rows > CHUNK_ROWS) as advance:
            for start in range(0, max(rows, 1), CHUNK_ROWS):
                chunk = inputs[start : start + CHUNK_ROWS]
                features, signs = torch.zeros(0, self.method.in_features), torch.zeros(0, 3)
                if rows:
                    features, signs = self.encoder.embed_with_signs(chunk, device_of(self.method))
                cases = cases_of(chunk, features, signs, columns, self.tree.root)
                cases = self.decider.recall(cases, chunk, columns) if recall else cases
                yield cases if within is None else cases._replace(within=within[start : start + CHUNK_ROWS])
                advance(len(features))

    def _warn_of_unused_columns(self, inputs: Any) -> None:
        """A few rows may well lack a value. If many all do, the column is probably written another way."""
        if isinstance(inputs, Texts) and len(inputs) >= 20:
            for name, known in zip(
                self.columns.others, self.encoder.known_columns(inputs) or (), strict=False
            ):
                if not known:
                    message = f"every value of {name!r} is missing or was not trained on, so it adds nothing"
                    warnings.warn(message, stacklevel=1)

    def _read(self, table: Any, text: Any, label: Any, labels_file: Any, within: Any) -> Rows:
        inputs = as_names(text) if text else self.columns.inputs
        columns = self.columns._replace(inputs=inputs, label=as_names(label or self.columns.label))
        return read_rows(
            table, columns, labels_file=labels_file, also=[within] if isinstance(within, str) else []
        )

    def _labelled(self, rows: Rows, within: Any) -> tuple[Rows, Tensor, Tensor | None]:
        """The rows that an answer can be scored on, their targets, and their nodes of `within`."""
        for note in rows.notes:
            warnings.warn(note, stacklevel=3)
        assert rows.labels is not None
        reader = LabelReader(self.tree, self.columns)
        target, nodes = reader.truth(reader.read(rows.labels)), self.within_nodes(rows.table, within)
        if not self.columns.partial_labels or (full := torch.isin(target, full_labels(self.tree))).all():
            return rows, target, nodes
        if not full.any():
            raise ValueError(f"{rows.table.file} has only partial labels, which no answer can be scored on")
        warnings.warn(f"{int((~full).sum()):,} rows are left out, as their labels are partial", stacklevel=3)
        return rows.take(np.flatnonzero(full)), target[full], None if nodes is None else nodes[full]


def _check_unseen(seen: Tensor, file: object, *, is_random: bool) -> None:
    """`seen` is the mask of the audited rows whose input the model was trained on."""
    if seen.all():
        raise ValueError(
            f"the model was trained on every row of {file}, so they say nothing of new rows; "
            "audit a random sample of rows that it has not seen"
        )
    if seen.any() and not is_random:
        warnings.warn(
            f"{int(seen.sum()):,} of the {len(seen):,} audited rows repeat a training row. Unless new rows "
            "do so as often, the promise will be too hopeful",
            stacklevel=3,
        )
