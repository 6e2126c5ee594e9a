"""The one calibrator that all methods share."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._calibration.promise import Chains, Evidence, Rule, acceptable_nodes, promised_cut
from hierloss._calibration.temperature import fit_logit_scale
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.majority import majority_node, subtree_probabilities
from hierloss._core.tree_module import TreeModule

Batches = Sequence[tuple[Tensor, ...]]  # of features and their target


class Calibrator(TreeModule):
    """A temperature on the label logits, then Platt scaling of the probability of a node's subtree.

    The temperature suits the labels as a whole. The second step, which keeps the order of the
    probabilities, corrects what is left for the nodes that are given as answers. `evidence` holds what it
    saw on the two halves of the validation rows, from which a precision can be promised.
    """

    logit_scale: Tensor
    platt: Tensor

    def __init__(self, tree: Hierarchy) -> None:
        super().__init__(tree)
        self.register_buffer("logit_scale", torch.ones(()))
        self.register_buffer("platt", torch.tensor([1.0, 0.0]))
        self.evidence: list[Evidence] = []

    def forward(self, label_logits: Tensor) -> tuple[Tensor, Tensor]:
        """The probability of each label, `[rows, labels]`, and of each node's subtree, `[rows, n]`."""
        tables = self._tables(label_logits.device)
        p = (label_logits.float() * self.logit_scale).softmax(1)
        return p, subtree_probabilities(p, tables.labels, tables, self.tree.level_starts)

    def confidence(self, probability: Tensor) -> Tensor:
        """The chance that an answer with this subtree probability is correct."""
        return torch.sigmoid(self.platt[0] * _log_odds(probability) + self.platt[1])

    def chains(self, p: Tensor, mass: Tensor) -> Chains:
        """Each row's possible answers: the path to the likeliest label under its deepest node above ½."""
        tables = self._tables(p.device)
        node = majority_node(mass)
        below = tables.ancestors[tables.labels].T[tables.levels[node]] == node[:, None]
        nodes = tables.ancestors[tables.labels[torch.where(below, p, -1).argmax(1)], 1:]
        return Chains(nodes, mass.gather(1, nodes))

    @torch.no_grad()
    def fit(
        self,
        label_logits: Callable[[Tensor], Tensor],
        predict: Callable[[Tensor], Tensor],
        tuning: Batches,
        held_out: Batches,
    ) -> Self:
        """Fit both steps to a model's logits and answers on the `tuning` rows, then observe both halves."""
        self.logit_scale.fill_(fit_logit_scale(self.tree, label_logits, tuning))
        stated, correct = [], []
        for features, target in tuning:
            p, mass = self(label_logits(features))
            answers = torch.cat([predict(features)[:, None], self.chains(p, mass).nodes[:, -1:]], 1)
            # Beside the method's answer, a label: --top-k needs the low probabilities right too.
            answered = answers > 0
            stated.append(mass.gather(1, answers)[answered])
            correct.append(is_correct(self.tree, answers, target[:, None])[answered])
        self.platt.copy_(_fit_platt(_log_odds(torch.cat(stated)).cpu(), torch.cat(correct).cpu()))
        self.evidence = [self.observe(label_logits, half) for half in (tuning, held_out)]
        return self

    @torch.no_grad()
    def observe(self, label_logits: Callable[[Tensor], Tensor], batches: Batches) -> Evidence:
        """The possible answers to labelled rows, and which of them are correct."""
        parts = []
        for features, target in batches:
            chains = self.chains(*self(label_logits(features)))
            parts.append([*chains, is_correct(self.tree, chains.nodes, target[:, None])])
        return Evidence(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))

    def rule(
        self,
        precision: float | None = None,
        confidence_level: float = 0.9,
        min_level: int = 1,
        leaves_only: bool = False,
    ) -> Rule:
        """The rule for the options of `Classifier.predict`; refused if the evidence cannot back them."""
        acceptable = acceptable_nodes(self.tree, min_level=min_level, leaves_only=leaves_only)
        if precision is None:
            return Rule(acceptable, None)
        tuning, held_out = (half.tally(acceptable) for half in self.evidence)
        return Rule(acceptable, promised_cut(tuning, held_out, precision, confidence_level))


def is_correct(tree: Hierarchy, answers: Tensor, target: Tensor) -> Tensor:
    """Whether each answer is its target or one of the target's ancestors."""
    tables = tables_of(tree, answers.device)
    return tables.ancestors[target, tables.levels[answers]] == answers


def _log_odds(probability: Tensor) -> Tensor:
    return probability.clamp(1e-6, 1 - 1e-6).logit()


def _fit_platt(log_odds: Tensor, correct: Tensor) -> Tensor:
    """Slope and intercept of a logistic regression, drawn toward the identity where rows are few."""
    with torch.inference_mode(False), torch.enable_grad():
        x, y = log_odds.double().clone(), correct.double().clone()
        change = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(change[0].exp() * x + change[1], y, reduction="sum")
            loss = loss + 10 * change.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)
    return torch.stack([change[0].exp(), change[1]]).detach()
