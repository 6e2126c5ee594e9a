"""The one calibrator, for hierloss's methods and for any other model's logits, and its checks of those."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._calibration.promise import Chains, Evidence, Promises, Refusal, Rule, acceptable_nodes
from hierloss._calibration.temperature import fit_logit_scale
from hierloss._core.chances import Chances
from hierloss._core.decoder import majority_node
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.targets import Classes, checked_classes, checked_target
from hierloss._core.tensors import (
    check_rows,
    check_width,
    checked_nodes,
    concatenated,
    refuse_unless,
    require,
    to_device,
)
from hierloss._core.tree_module import Constant, TreeModule

SAMPLES = ("guide", "held_out", "test", "audit")  # the names in a state of the evidence for `Promises`
_ENOUGH_VALUES = 16  # fewer logits may sum to about 1 by chance, so then the sums must be exact
_GAIN_RATIO, _Z_SCORE = 4, 3.5  # how far the rows that exchanges mend must outnumber those that they spoil
_EXPECTED_RIGHT, _SHARE_RIGHT = 50, 0.02
_ADVICE = (
    "Give Hierarchy.from_classes or with_classes the classes in the order of the model's outputs, "
    "or give the node of each logit as classes="
)


class Calibrator(TreeModule):
    """Calibrated confidence and a promise of precision for any model's logits `[..., classes]`.

    One half of the validation rows fits a temperature, and then Platt scaling for the nodes that are given
    as answers. The other half fits nothing, and is held out to check a precision. All of it is in the
    `state_dict`. Methods other than `fit`, `predict`, `probabilities` and `confidence` are not public.

    Args:
        tree: The labels.
        classes: The node id of each logit, if they are not `tree.labels`. A tree from
            `Hierarchy.from_classes` needs none.

    Examples:
        >>> tree = Hierarchy.from_classes(["a", "b > c", "b > d"])
        >>> calibrator = Calibrator(tree).fit(5 * torch.eye(3).repeat(40, 1), torch.arange(3).repeat(40))
        >>> tree.decode(calibrator.predict(torch.tensor([[0.0, 5.0, 0.0], [1.0, 2.0, 2.0]])))
        ['b > c', 'b']
    """

    logit_scale: Tensor
    platt: Tensor

    def __init__(self, tree: Hierarchy, classes: Classes | None = None) -> None:
        super().__init__(tree, fingerprint=True)
        self._classes = Constant(nodes := checked_classes(classes, tree, "the logits"))
        if len(nodes.unique()) < len(nodes):
            raise ValueError("classes names a node twice; each logit needs a node of its own")
        self._add_buffer("logit_scale", torch.ones((), device="cpu"))
        self._add_buffer("platt", torch.tensor([1.0, 0.0], device="cpu"))
        self.evidence: list[Evidence] = []  # on the CPU, and in the state by hooks

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.evidence = []

    def fit(self, logits: Tensor, target: Tensor, *, ignore_index: int = -100) -> Self:
        """Fit to validation rows that the model was not trained or tuned on. `target` holds node ids."""
        rows = self._rows(logits)
        nodes, counted = checked_target(target, self.tree, ignore_index, any_node=True)
        check_rows(logits, target)
        rows, nodes = rows[counted.flatten().to(rows.device)], nodes[counted].to(rows.device)
        if len(nodes) < 2:
            raise ValueError(
                f"calibrating needs at least 2 rows, and hundreds to be of use; got {len(nodes)}"
            )
        require(rows.isfinite(), rows, "is among the logits, which must be finite")
        check_not_probabilities(rows.cpu())
        unlisted = nodes[~torch.isin(nodes, self._classes.on(nodes.device))]
        checked_target(unlisted.cpu(), self.tree)  # a target that has no logit must at least be a label
        check_column_order(rows, self._classes.cpu, nodes, self.tree)
        order = torch.randperm(len(nodes), generator=torch.Generator().manual_seed(0), device="cpu")
        size = max(16, 2**24 // len(self.tree))
        halves = [[(rows[x].detach(), nodes[x]) for x in half.split(size)] for half in order.chunk(2)]
        self.logit_scale.fill_(fit_logit_scale(self._classes.cpu, lambda logits: logits, halves[0]))
        tuning = ((self.chances(x), target) for x, target in halves[0])
        self.fit_confidence((chances, chances.majority(), target) for chances, target in tuning)
        self.evidence = [
            concatenated([self.observe(self.chances(x), target) for x, target in half]) for half in halves
        ]
        return self

    def forward(self, logits: Tensor) -> Tensor:
        """`predict` without a precision."""
        return majority_node(self.probabilities(logits), self._tables(logits.device))

    def predict(
        self,
        logits: Tensor,
        *,
        precision: float | None = None,
        confidence_level: float = 0.9,
        min_level: int = 1,
        leaves_only: bool = False,
    ) -> Tensor:
        """A node id for each row: the deepest node with a probability above ½.

        With `precision`, answers are backed off until that share of those other than the root is correct,
        with a chance of `confidence_level`; a `ValueError` says if the rows cannot back that. `min_level`
        and `leaves_only` turn shallower answers into the root, so that the promise is about the others.
        """
        rule, chances = self.rule(precision, confidence_level, min_level, leaves_only), self.chances(logits)
        check_not_probabilities(logits)
        nodes = (
            chances.majority() if rule.cut is None else chains_of(chances).answer(rule.cut, self.tree.root)
        )
        acceptable = to_device(rule.acceptable, nodes.device)[nodes]
        return torch.where(acceptable, nodes, self.tree.root).view(logits.shape[:-1])

    def probabilities(self, logits: Tensor) -> Tensor:
        """`[..., len(tree)]`: the probability that the truth is in each node's subtree."""
        mass = self.chances(logits).masses()
        check_not_probabilities(logits)
        return mass.view(*logits.shape[:-1], len(self.tree))

    def confidence(self, logits: Tensor, nodes: Tensor) -> Tensor:
        """The chance that each row's answer in `nodes` is the truth or above it; 1 for the root."""
        nodes = checked_nodes(nodes, len(self.tree), "nodes")
        check_rows(logits, nodes)
        stated = self.platt_scaled(self.probabilities(logits).gather(-1, nodes[..., None])[..., 0])
        return stated.masked_fill(nodes == self.tree.root, 1)

    def chances(self, logits: Tensor) -> Chances:
        p = (self._rows(logits) * to_device(self.logit_scale, logits.device)).softmax(1)
        return Chances(self._tables(p.device), self._classes.on(p.device)[None], p)

    def platt_scaled(self, probability: Tensor) -> Tensor:
        """The chance that an answer with this subtree probability is correct."""
        slope, intercept = to_device(self.platt, probability.device)
        return torch.sigmoid(slope * _log_odds(probability) + intercept)

    def fit_confidence(self, batches: Iterable[tuple[Chances, Tensor, Tensor]]) -> None:
        """Fit the Platt scaling to batches of chances, the model's own answers and the target."""
        stated, correct = [], []
        for chances, own, target in batches:
            # Beside the model's answer, a class: the likeliest few need the low probabilities right too.
            answers = torch.cat([own[:, None], chains_of(chances).nodes[:, -1:]], 1)
            given = answers != self.tree.root
            stated.append(chances.mass(answers)[given])
            correct.append(is_correct(self.tree, answers, target[:, None])[given])
        self.platt.copy_(fit_platt(_log_odds(torch.cat(stated)).cpu(), torch.cat(correct).cpu()))

    def observe(self, chances: Chances, target: Tensor) -> Evidence:
        """The possible answers to labelled rows, and which of them are correct."""
        chains = chains_of(chances)
        correct = is_correct(self.tree, chains.nodes, target[:, None])
        unknown = torch.full_like(chances.p[:, 0], torch.inf)
        return Evidence(*chains, correct, unknown, torch.ones_like(target), target < 0)

    def rule(
        self,
        precision: float | None = None,
        confidence_level: float = 0.9,
        min_level: int = 1,
        leaves_only: bool = False,
        unchecked: Tensor | None = None,
        recalled_share: float | None = None,
        *,
        explains: bool = True,
    ) -> Rule:
        """The rule for the options of `Classifier.predict`; refused if the evidence cannot back them.

        A precision is promised for none of the nodes `unchecked`. `recalled_share` is for `Promises`.
        A refusal `explains` what could be promised, which takes ten times as long as to find a rule.
        """
        deep_enough = acceptable_nodes(self.tree, min_level=min_level, leaves_only=leaves_only)
        if precision is None:
            return Rule(deep_enough, deep_enough, None)
        if not self.evidence:
            raise Refusal(
                "a precision needs coded validation rows, and none were seen; calibrate or fit first"
            )
        acceptable = deep_enough if unchecked is None else deep_enough.index_fill(0, unchecked, False)
        promises = Promises(self.evidence, acceptable, confidence_level, recalled_share)
        if (cuts := promises.cuts(precision)) is None:
            raise promises.refusal(precision) if explains else Refusal()
        return Rule(deep_enough, acceptable, *cuts)

    def _rows(self, logits: Tensor) -> Tensor:
        check_width(logits, len(self._classes.cpu), "one logit for each class")
        return logits.reshape(-1, logits.shape[-1]).float()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._classes.cpu.equal(tables_of(self.tree).labels):
            destination[prefix + "classes"] = self._classes.cpu
        for half, rows in zip(SAMPLES, self.evidence, strict=False):
            destination |= {f"{prefix}{half}.{name}": values for name, values in rows._asdict().items()}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """The evidence has a row for each validation row, so it cannot be copied into buffers."""
        names = [[f"{prefix}{half}.{name}" for name in Evidence._fields] for half in SAMPLES]
        if prefix + "platt" in state:
            if not state.pop(prefix + "classes", tables_of(self.tree).labels).cpu().equal(self._classes.cpu):
                raise RuntimeError("this state is that of a Calibrator with other classes; give it the same")
            found = [half for half in names if half[0] in state]
            for nodes, *_, cluster, mixed in found:
                ones = torch.ones(len(state[nodes]), dtype=torch.long)
                state.setdefault(cluster, ones)
                state.setdefault(mixed, ones == 0)
            self.evidence = [Evidence(*(state.pop(name).cpu() for name in half)) for half in found]
        super()._load_from_state_dict(state, prefix, *arguments)


def chains_of(chances: Chances) -> Chains:
    """Each row's possible answers: the path to the likeliest class under its deepest node above ½."""
    place = torch.where(chances.under(chances.majority()), chances.p, -1).argmax(1, keepdim=True)
    nodes = chances.tables.ancestors[chances.classes_at(place)[:, 0], 1:]
    return Chains(nodes, chances.mass(nodes))


def is_correct(tree: Hierarchy, answers: Tensor, target: Tensor) -> Tensor:
    """Whether each answer is its target or one of the target's ancestors."""
    tables = tables_of(tree, answers.device)
    return tables.ancestors[target, tables.levels[answers]] == answers


def _log_odds(probability: Tensor) -> Tensor:
    return probability.clamp(1e-6, 1 - 1e-6).logit()


def fit_platt(log_odds: Tensor, correct: Tensor, pull: float = 10) -> Tensor:
    """Slope and intercept of a logistic regression, with a `pull` toward the identity for few rows."""
    with torch.inference_mode(False), torch.enable_grad():
        x, y = log_odds.double().clone(), correct.double().clone()
        change = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(change[0].exp() * x + change[1], y, reduction="sum")
            loss = loss + pull * change.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)
    return torch.stack([change[0].exp(), change[1]]).detach()


def check_not_probabilities(logits: Tensor) -> None:
    """Refuse `[..., classes]` whose every row is a distribution."""
    if logits.numel() and logits.shape[-1] > 1:
        tolerance = 0.01 if logits.numel() >= _ENOUGH_VALUES else 1e-6
        off_one = (logits.detach().float().sum(-1) - 1).abs()
        refuse_unless(
            (logits < 0).any() | ~(off_one < tolerance).all(),
            "each row sums to 1, as probabilities do; pass logits, or p.clamp_min(1e-12).log()",
        )


def check_column_order(logits: Tensor, classes: Tensor, target: Tensor, tree: Hierarchy) -> None:
    """Refuse logits `[rows, classes]` whose columns do not stand for the nodes `classes`."""
    probability, columns = logits.detach().softmax(1).max(1)
    likeliest, target = classes[columns.cpu()], target.cpu()
    _check_exchanges(likeliest, target, tree)
    # With many classes and few rows, no exchange recurs. Then the sign is a sure model that is never right.
    counted = torch.isin(target, classes)
    expected, right = float(probability.cpu()[counted].sum()), int((likeliest == target).sum())
    if expected >= _EXPECTED_RIGHT and right <= _SHARE_RIGHT * expected:
        raise ValueError(
            "the logits are not in the order that they are taken for, or the model is not trained: "
            f"the highest is right on {right} rows, where its probabilities expect {expected:.0f}. {_ADVICE}"
        )


def _check_exchanges(likeliest: Tensor, target: Tensor, tree: Hierarchy) -> None:
    """Refuse a model whose likeliest classes are right far more often once some of them are exchanged.

    Each half of the rows finds the exchanges that are tried on the other, so chance alone does not find any.
    """
    halves = slice(0, None, 2), slice(1, None, 2)
    meant = likeliest.clone()
    for finding, trying in (halves, halves[::-1]):
        meant[trying] = _exchanges(likeliest[finding], target[finding], len(tree))[likeliest[trying]]
    mended = target[(meant == target) & (likeliest != target)]
    if not len(mended):
        return
    # Any answer gains by being renamed to a frequent class, so the commonest one is not counted.
    commonest = mended.mode().values
    gained, lost = int((mended != commonest).sum()), int(((meant != target) & (likeliest == target)).sum())
    if gained > _GAIN_RATIO * lost and gained - lost > _Z_SCORE * (gained + lost) ** 0.5:
        said, true = tree.decode(torch.stack([likeliest[target == commonest].mode().values, commonest]))
        raise ValueError(
            f"the logits are not in the order that they are taken for: where the target is {true!r}, the "
            f"highest is mostly that of {said!r}. {_ADVICE}"
        )


def _exchanges(answers: Tensor, truth: Tensor, nodes: int) -> Tensor:
    """For each node as an answer, the node that it stands for.

    Answer a stands for truth b if each is the other's commonest partner, and the answer b stands for another
    node too. A model that only mistakes one class for another shows no such chain.
    """
    pairs, counts = (answers * nodes + truth).unique(return_counts=True)
    said, true = pairs // nodes, pairs % nodes
    most_said, most_true = (
        counts.new_zeros(nodes).scatter_reduce(0, x, counts, "amax") for x in (said, true)
    )
    together = (counts == most_said[said]) & (counts == most_true[true])
    same = torch.arange(nodes, device="cpu")
    meant = same.scatter_reduce(0, said[together], true[together], "amax", include_self=False)
    return torch.where(meant[meant] != meant, meant, same)
