"""A saved model at work."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from hierloss._calibration.promise import acceptable_nodes, promised_cut
from hierloss._classifier.model import Answers, Model
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss.encoders._encoder import CHUNK_ROWS
from hierloss.io._spelling import tidy


class Classifier:
    """A trained model, which `Classifier.load` opens."""

    def __init__(self, _model: Model) -> None:
        self._model = _model

    @classmethod
    def load(cls, folder: str | PathLike[str], *, device: torch.device | str | None = None) -> Self:
        """Open a model folder, on a GPU if there is one unless `device` says otherwise."""
        return cls(Model.load(Path(folder), device))

    @property
    def tree(self) -> Hierarchy:
        """The labels."""
        return self._model.tree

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
            texts: Strings; a missing or empty one gets no answer. For a model of numeric features, an
                array, a sparse matrix or a DataFrame. A pandas index is kept.
            precision: Back answers off until this share of those not flagged for review is correct.
            confidence_level: How sure that promise is to hold.
            min_level: Flag shallower answers for review.
            leaves_only: Flag answers that are not leaves for review.
            top_k: Add the likeliest labels, as `top1`, `top1_confidence`, `top1_code` and so on.
        """
        policy = Policy(self._model, precision, confidence_level, min_level, leaves_only, top_k)
        frames = [policy.frame(answers) for answers in policy.answers(self._checked(texts))]
        result = pd.concat(frames, ignore_index=True)
        return result.set_axis(texts.index) if isinstance(texts, pd.Series | pd.DataFrame) else result

    def _checked(self, inputs: Any) -> Any:
        if self._model.reads_text:
            if isinstance(inputs, str | pd.DataFrame):
                raise TypeError(f"expected a list or a column of texts, got a {type(inputs).__name__}")
            return [_checked_text(text) for text in inputs]
        if isinstance(inputs, pd.DataFrame) and (columns := self._model.columns.inputs):
            if missing := [column for column in columns if column not in inputs]:
                raise ValueError(f"the model needs the columns {', '.join(missing)}")
            inputs = inputs[columns]
        return sparse.csr_array(inputs) if sparse.issparse(inputs) else np.asarray(inputs)


def _checked_text(text: object) -> str:
    if isinstance(text, str):
        return tidy(text)
    if pd.isna(text) is True:
        return ""
    raise TypeError(f"expected a text, got {text!r}")


class Policy:
    """A model with the options of `Classifier.predict`, which are checked before any row is coded."""

    def __init__(
        self,
        model: Model,
        precision: float | None = None,
        confidence_level: float = 0.9,
        min_level: int = 1,
        leaves_only: bool = False,
        top_k: int = 0,
    ) -> None:
        if top_k < 0:
            raise ValueError(f"top-k must not be negative, got {top_k}")
        self.model, self.top_k = model, top_k
        self.acceptable = acceptable_nodes(model.tree, min_level=min_level, leaves_only=leaves_only)
        self.cut: float | None = None
        if precision is not None:
            guide, held_out = model.guide.tally(self.acceptable), model.held_out.tally(self.acceptable)
            self.cut = promised_cut(guide, held_out, precision, confidence_level)

    def answers(self, inputs: Any) -> Iterator[Answers]:
        """The answers to consecutive chunks of `inputs`; one empty chunk if there are none."""
        rows = len(inputs) if isinstance(inputs, list) else inputs.shape[0]
        for start in range(0, max(rows, 1), CHUNK_ROWS):
            chunk = inputs[start : start + CHUNK_ROWS]
            answers = self._answer(self.model.encoder._embed(chunk))
            if isinstance(chunk, list):
                empty = torch.tensor([not text for text in chunk], dtype=torch.bool)
                for column in answers:
                    column[empty] = torch.nan if column.is_floating_point() else 0
            yield answers

    def _answer(self, features: torch.Tensor) -> Answers:
        return self.model.answer(features, cut=self.cut, top_k=self.top_k, among=self.acceptable)

    def columns(self) -> list[str]:
        """The names of the result columns."""
        no_rows = torch.zeros(0, self.model.method.in_features)
        return list(self.frame(self._answer(no_rows)))

    def frame(self, answers: Answers) -> pd.DataFrame:
        """The result columns."""
        tree = self.model.tree
        columns = {
            "prediction": pd.Series(tree.decode(answers.nodes), dtype=str),
            "level": tables_of(tree).levels[answers.nodes].numpy(),
            "confidence": answers.confidence.double().numpy().round(4),
            "review": ~self.acceptable[answers.nodes].numpy(),
            **self._code_column("code", answers.nodes),
        }
        for k, nodes in enumerate(answers.top_nodes.T):
            columns[f"top{k + 1}"] = pd.Series(tree.decode(nodes), dtype=str)
            columns[f"top{k + 1}_confidence"] = answers.top_confidence[:, k].double().numpy().round(4)
            columns |= self._code_column(f"top{k + 1}_code", nodes)
        return pd.DataFrame(columns)

    def _code_column(self, name: str, nodes: torch.Tensor) -> dict[str, pd.Series]:
        if not (codes := self.model.tree.codes):
            return {}
        return {name: pd.Series([codes[node] if node else "" for node in nodes.tolist()], dtype=str)}
