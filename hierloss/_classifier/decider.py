"""The contract of a decider: all that is fitted after training, and turns a method's logits into answers.

That is the calibration, the evidence for a promise of precision, the archive and the limits of familiar
rows. A decider is the only writer of that state, which holds no text.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from hierloss._calibration.promise import Refusal
from hierloss._classifier.archive import RULED, Archive, hash_texts
from hierloss._classifier.cases import Answers, Cases, Reason, in_batches
from hierloss._core.tensors import to_device
from hierloss._data.columns import Columns
from hierloss._data.corpus import Corpus
from hierloss._data.inputs import Texts
from hierloss._data.splits import Split
from hierloss._settings import AnswerOptions

APPROXIMATE = (
    "The promise of precision is approximate: it rests on rows that also served to tune the model. "
    "`hierloss calibrate` makes it exact, from audited rows."
)
_FALSE_ALARMS = 0.015  # the share of ordinary texts that count as unfamiliar, at most
_LEAST_LIMIT = 2.0  # in standard deviations, for rows that are all much alike
_LEAST_SPREAD = 0.05  # of a sign that hardly varies, such as the unknown words of a small vocabulary


class Familiarity(NamedTuple):
    """The limits of ordinary rows, from some that the model was not trained on.

    A text is unfamiliar if three signs together are high: its unknown n-grams, its unknown words, and how
    little its best label stands out. Any row is if its features are twice as long as ordinary rows' get.
    """

    mean: Tensor  # of each sign
    spread: Tensor
    limit: Tensor  # on the sum of the standardised signs
    longest: Tensor

    @staticmethod
    @torch.no_grad()
    def of(method: Any, cases: Cases, *, of_texts: bool) -> "Familiarity":
        batches = in_batches(method, cases.features, cases.signs)
        signs = torch.cat([_with_lead(each, method.scored(x).logits).cpu() for x, each in batches])
        signs = signs[:: 1 + len(signs) // 100_000]
        lengths, others = signs[:, 0], signs[:, 1:]
        mean, spread = others.mean(0), others.std(0, correction=0).clamp_min(_LEAST_SPREAD)
        limit = ((others - mean) / spread).sum(1).quantile(1 - _FALSE_ALARMS, interpolation="higher")
        limit = limit.clamp_min(_LEAST_LIMIT) if of_texts else torch.tensor(torch.inf)
        return Familiarity(mean, spread, limit, 2 * lengths.quantile(0.999, interpolation="higher"))

    def is_exceeded(self, signs: Tensor, logits: Tensor) -> Tensor:
        mean, spread, limit, longest = (to_device(x, signs.device) for x in self)
        signs = _with_lead(signs, logits)
        return (((signs[:, 1:] - mean) / spread).sum(1) > limit) | ~(signs[:, 0] <= longest)


def _with_lead(signs: Tensor, logits: Tensor) -> Tensor:
    """The encoder's signs, and as a fourth minus the lead of the best logit over the mean."""
    return torch.cat([signs, (logits.mean(1) - logits.amax(1))[:, None]], 1)


class Unseen(NamedTuple):
    """The labelled rows that a decider is fitted to, without the archive's answers."""

    method: Any  # one that was not trained on `tuning`: the final one, or the folds' as one
    tuning: Cases
    rows: Split  # those of `tuning`
    held_out: Cases | None = None  # the corpus's rows of this name, if it has any
    test: Cases | None = None
    typical: int | None = None  # with folds, the rows of the first, the only one that trained at full length


class LabelFits(NamedTuple):
    """For each row, how likely its label is (of a set, the least likely one), and the likeliest label."""

    label: Tensor
    own: Tensor  # its probability
    best: Tensor  # that of the likeliest label
    nodes: Tensor  # that label; the root if the row's set has it


@dataclass(kw_only=True)
class Decider(ABC):
    """Weighs a method's logits against what else is known of a row."""

    method: Any
    archive: Archive | None = None
    familiarity: Familiarity | None = None
    measured: Tensor | None = None  # what the last audit found, as `audit.measure` gives it
    trained_on_all: bool = False  # whether the method trained with folds, and so on its validation rows too
    approximate: bool = False  # whether the promise rests on rows that tuned too
    outdated: bool = False  # whether it rests on evidence that counted each group of repeats once
    recalls_numbers: bool = True  # whether the archive's hashes cover the rows' numbers

    _FLAGS: ClassVar[tuple[str, ...]] = ("trained_on_all", "approximate", "outdated", "recalls_numbers")
    _PARTS: ClassVar[dict[str, Any]] = {"archive": Archive, "familiarity": Familiarity}

    @property
    def root(self) -> int:
        return self.method.tree.root

    @classmethod
    @abstractmethod
    def untuned(cls, method: Any, corpus: Corpus, earlier: Archive | None = None) -> Self:
        """With what the training rows alone say. `earlier` is the archive of the model to start from."""

    @abstractmethod
    def fit(self, unseen: Unseen, corpus: Corpus) -> None:
        """Tune and calibrate, after training."""

    @abstractmethod
    def audited(self, cases: Cases, *, of_texts: bool, uses_within: bool) -> Self:
        """A copy whose calibration and promise rest on these labelled cases."""

    @abstractmethod
    def check(self, options: AnswerOptions) -> None:
        """Refuse options that it cannot follow, or a precision that it cannot promise; warn of others."""

    @abstractmethod
    def answer(self, cases: Cases, options: AnswerOptions, *, probabilities: bool = False) -> Answers: ...

    @abstractmethod
    def probabilities(self, cases: Cases) -> Tensor:
        """`[rows, n]` on the CPU: the probability that the truth is at or below each node."""

    def tally_ranking(self, cases: Cases) -> Tensor:
        """What the task's figures need of labelled cases beside their answers. Those of several add up."""
        return torch.zeros(0)

    @abstractmethod
    def label_fits(self, cases: Cases) -> LabelFits: ...

    @abstractmethod
    def describe_promise(self) -> str:
        """After an audit, what the promise rests on and what it gives."""

    @abstractmethod
    def onnx_outputs(self, features: Tensor, characters: Tensor | None, top_k: int) -> dict[str, Tensor]:
        """The outputs of an exported graph, by name."""

    def entries(self, inputs: Any, columns: Columns) -> Archive | None:
        """What the archive, if there is one, says of each row. A ruling is about the main text alone."""
        if not self.archive:
            return None
        found = self.archive.recall(hash_texts(inputs, with_numbers=self.recalls_numbers), self.root)
        if (columns.others or columns.main) and (self.archive.agreement == RULED).any():
            ruled = self.archive.recall(hash_texts(Texts.of(inputs).column(columns.main)), self.root)
            return ruled.otherwise(found, ruled.agreement == RULED)
        return found

    def recall(self, cases: Cases, inputs: Any, columns: Columns) -> Cases:
        """The cases of these inputs, with the archive's answers."""
        entries = self.entries(inputs, columns)
        return cases.with_entries(entries) if entries else cases

    def reviewed(self, inputs: Any, target: Tensor, measured: Tensor | None) -> Self:
        """A copy that knows what an audit `measured`, and doubts the archive where these rows differ."""
        archive = self.archive
        if archive:
            hashes = hash_texts(inputs, with_numbers=self.recalls_numbers)
            is_known = (archive.recall(hashes, self.root).nodes != self.root) & torch.isin(
                target, self.method.tree.labels
            )
            archive = archive.overruled(hashes[is_known], target[is_known], self.root)
        return replace(self, archive=archive, measured=measured)

    def modules(self) -> nn.ModuleDict:
        """The parts that live on a device."""
        return nn.ModuleDict({"method": self.method})

    def state(self) -> dict[str, Tensor]:
        """All of it, the method's weights included."""
        state = self.modules().state_dict() | {
            name: torch.tensor(getattr(self, name)) for name in self._FLAGS
        }
        for name in self._PARTS:
            if part := getattr(self, name):
                state |= {f"{name}.{field}": values for field, values in part._asdict().items()}
        return state | ({} if self.measured is None else {"measured": self.measured})

    @classmethod
    def from_state(cls, method: Any, state: Mapping[str, Tensor], **others: Any) -> Self:
        """The inverse of `state`, which puts the weights into `method`."""
        found = {name: state[name].item() for name in cls._FLAGS}
        for name, part in cls._PARTS.items():
            if f"{name}.{part._fields[0]}" in state:
                found[name] = part(*(state[f"{name}.{field}"] for field in part._fields))
        decider = cls(method=method, measured=state.get("measured"), **found, **others)  # type: ignore[arg-type]
        modules = decider.modules()
        modules.load_state_dict({key: x for key, x in state.items() if key.partition(".")[0] in modules})
        return decider

    def _check_evidence(self, options: AnswerOptions) -> None:
        if self.outdated and options.precision is not None:
            raise Refusal(
                "this model is of an earlier release, whose promise of precision could fail where inputs "
                "repeat; give `hierloss calibrate` a random sample of coded rows, or train it again"
            )

    def _with_familiarity(self, cases: Cases, logits: Tensor) -> Cases:
        """A batch whose unfamiliar rows are in doubt, unless the archive knows them."""
        if not self.familiarity:
            return cases
        odd = self.familiarity.is_exceeded(cases.signs, logits) & (cases.recalled == self.root)
        return cases._replace(doubt=cases.doubt.maximum(odd * Reason.UNFAMILIAR))
