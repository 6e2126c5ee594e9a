"""The cascade hinge loss and its decoder on either kind of head, and the same head with a softmax."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from hierloss._calibration.temperature import NO_NEAR, fit_method_scale, fit_near
from hierloss._core.chances import Chances, ListedChances
from hierloss._core.coupled import CoupledStep
from hierloss._core.decoder import CascadeDecoder, MajorityDecoder, Proposals
from hierloss._core.fused import blocked_proposals, fused_cascade_loss
from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.loss import (
    CascadeHingeLoss,
    Scores,
    plain_hinge,
    weighted_mean,
    weighted_rows,
)
from hierloss._core.sampled import SampledLoss
from hierloss._core.shortlist import SCORED, Scored, Search, logits_at
from hierloss._core.targets import Beliefs, Classes, Labels, Shares, Targets, is_soft
from hierloss._core.tensors import (
    ONE_BLOCK,
    Blocks,
    at_least_float32,
    check_rows,
    is_eager_cpu,
    is_transformed,
)
from hierloss._core.tree_module import Constant
from hierloss.methods._method import Batches, Headed

# The width from which the scores are not stored. The fused loss waits for a GPU, so it must save more there.
_FUSED_ON_CPU, _FUSED_ON_GPU = 1_000, 50_000
_OF_REST = ("rest", "rest_scale")  # buffers: the `near` and the `scale` of `Search.with_estimated_rest`


class Outputs(NamedTuple):
    """What `Cascade.loss`, `label_logits` and `predict` give."""

    loss: Tensor | None
    logits: Tensor
    nodes: Tensor


class _HingeCascade(Headed):
    def __init__(self, head: CascadeHead, thresholds: float | None, **options: Any) -> None:
        super().__init__(head, **options)
        self.criterion = CascadeHingeLoss(head.tree, **self._target_options)
        self.decoder = CascadeDecoder(head.tree, thresholds=thresholds)

    def predict(self, features: Tensor) -> Tensor:
        return self.decoder(self._to_decode(features))

    @torch.no_grad()
    def tune(self, batches: Batches) -> None:
        self.decoder.tune_batches((self._to_decode(x), self._exact(target)) for x, target in batches)

    def _to_decode(self, features: Tensor) -> Scores:
        return self.head(self.hidden(features))


class Cascade(_HingeCascade):
    """A head, its loss and its decoder in one module, to take the place of `nn.Linear` and cross-entropy.

    It is a coupled `CascadeHead`. Its loss is a weighted mean of cross-entropy and of `CascadeHingeLoss`
    divided by the tree's height, so the learning rates that suit cross-entropy suit it too. Until `tune`
    finds better thresholds, it answers with the deepest node whose score is above ¼: a probability of 0.62
    at the default margin. That is more than ½ because a trained network is surer than it should be.

    Args:
        in_features: The width of the features.
        tree: The labels.
        hidden: The width of a residual layer before the head; 0 for none.
        margin: The log-odds from which a node has no hinge loss.
        cross_entropy: Cross-entropy's share of the loss; 0 leaves the hinge alone.
        shortlist: For very many labels, how many of them a batch trains against beside its own, such as
            1024; 0 for all. The gradient of `head.weight` is then sparse, and `predict` searches.
        matches: For a run's own use.
        weight: As for `CascadeHingeLoss`, and so are the others and soft targets.

    Examples:
        >>> tree = Hierarchy.from_classes(["b > c", "a", "b > d"])
        >>> head, features = Cascade(8, tree), torch.zeros(2, 8)
        >>> head.loss(features, torch.tensor([0, 2])).backward()
        >>> tree.decode(head.predict(features))
        ['b', 'b']
    """

    rest: Tensor
    rest_scale: Tensor

    def __init__(
        self,
        in_features: int,
        tree: Hierarchy,
        *,
        hidden: int = 0,
        margin: float = 2.0,
        cross_entropy: float = 0.5,
        shortlist: int = 0,
        matches: int = 0,
        weight: Sequence[float] | Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        partial_labels: bool = False,
        classes: Classes | None = None,
    ) -> None:
        if not 0 <= cross_entropy <= 1:
            raise ValueError(f"cross_entropy is a share from 0 to 1, got {cross_entropy!r}")
        if shortlist and partial_labels:
            raise ValueError("a shortlist does not go with partial labels, which may each stand for many")
        super().__init__(
            CascadeHead(in_features - 2 * matches, tree, kind="coupled", margin=margin),
            thresholds=0.25,
            hidden=hidden,
            matches=matches,
            margin=margin,
            cross_entropy=cross_entropy,
            weight=weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            partial_labels=partial_labels,
            classes=classes,
            **({"shortlist": shortlist} if shortlist else {}),
        )
        self._margin, self._ce_share, self._targets = margin, cross_entropy, self.criterion.targets
        self.has_shortlist, self._sampled, self._search = bool(shortlist), None, Search()
        if shortlist:
            self._targets = Targets(tree, weight=weight, ignore_index=ignore_index, classes=classes)
            self._sampled = SampledLoss(
                tree, shortlist, margin, cross_entropy, label_smoothing, self._targets.weight
            )
            rest = 0.0 if len(tree.labels) > SCORED else NO_NEAR
            for name, value in zip(_OF_REST, (rest, 1.0), strict=True):
                self._add_buffer(name, torch.tensor(value, device="cpu"))
        self._step = CoupledStep(tree, margin, cross_entropy)
        levels = tables_of(tree).membership.sum(1).float()  # in which each column takes part
        self._column_weights = Constant(levels * ((1 - cross_entropy) / tree.height))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self._loss(features, target, ONE_BLOCK)

    def loss_of_blocks(self, features: Tensor, target: Tensor, blocks: Blocks) -> Tensor:
        if type(self).loss is not Cascade.loss or self.options["hidden"]:
            return self.loss(features, target)
        return self._loss(features, target, blocks)

    def _loss(self, features: Tensor, target: Tensor, blocks: Blocks) -> Tensor:
        (rows, matches), weight = self._split(features), self.head.weight
        rows, truth = rows.reshape(-1, self.head.in_features), self._truth(features, target)
        if self._sampled:
            return weighted_mean(self._sampled(self.head, rows, truth, matches.columns), truth.weights)
        quick = (
            is_eager_cpu(rows)
            and len(rows)
            and type(weight) is nn.Parameter
            and not torch.is_autocast_enabled("cpu")
        )
        if quick and isinstance(truth, Labels) and rows.dtype == weight.dtype == truth.weights.dtype:

            def plain(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
                state = {"weight": weight, "bias": bias}
                return self._summed_loss(functional_call(self.head, state, rows), truth)

            summed = self._step.loss(rows, self.head, truth, plain, blocks)
        else:
            summed = self._summed_loss(self.head(rows), truth)
        return weighted_mean(summed, truth.weights)

    def outputs(self, features: Tensor, target: Tensor | None = None) -> Outputs:
        """The loss if there is a target, all logits and the answers; without a shortlist, in one pass."""
        logits, loss = self.label_logits(features), None
        if self._sampled:
            return Outputs(
                None if target is None else self.loss(features, target), logits, self.predict(features)
            )
        scores = self.head.scores_of(logits)
        if target is not None:
            truth = self._truth(features, target)
            summed = self._summed_loss(scores.reshape(-1, scores.shape[-1]), truth)
            loss = weighted_mean(summed, truth.weights)
        return Outputs(loss, logits, self.decoder(scores.detach()))

    @torch.no_grad()
    def tune(self, batches: Batches) -> None:
        """Fit a temperature, and set the thresholds that come closest to Theorem 1's answers under it.

        So one number is fitted to the targets. A few hundred rows are too few to fit one for each level.
        """
        rows = []
        for features, target in batches:
            check_rows(features, target)
            rows.append((features.reshape(-1, features.shape[-1]), self._exact(target).flatten()))
        scale = fit_method_scale(self, rows)
        if self._sampled:
            self.rest_scale.fill_(scale)
            self.rest.fill_(NO_NEAR)  # as `fit_near` needs
            self.rest.fill_(fit_near(self, rows, scale))
        lists = (self.scored(features[target != -100]) for features, target in rows)
        self.decoder.imitate(
            (self._scores(x), Chances.of(self._tables(x.logits.device), x, scale).majority()) for x in lists
        )

    @property
    def scored_labels(self) -> int:
        return min(SCORED, super().scored_labels) if self._sampled else super().scored_labels

    def scored(self, features: Tensor) -> Scored:
        if not self._sampled:
            return super().scored(features)
        return self._search.with_estimated_rest(self.head, *self._split(features), self.rest, self.rest_scale)

    def logits_at(self, features: Tensor, columns: Tensor) -> Tensor:
        return (
            logits_at(self.head, *self._split(features), columns)
            if self._sampled
            else self.label_logits(features)
        )

    def sparse_parameters(self) -> list[nn.Parameter]:
        return [self.head.weight] if self._sampled else []

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """The same weights serve with a shortlist and without."""
        for name in _OF_REST:
            if not self._sampled:
                state.pop(prefix + name, None)
            elif prefix + "head.weight" in state:
                state.setdefault(prefix + name, self._starting_values[name].cpu)
        super()._load_from_state_dict(state, prefix, *arguments)

    def _to_decode(self, features: Tensor) -> Scores:
        if not self._sampled:
            return self.head.scores_of(self.label_logits(features))
        with torch.no_grad():
            found = self._scores(self.scored(features.reshape(-1, features.shape[-1])))
        return Proposals(*(x.view(*features.shape[:-1], self.tree.height) for x in found))

    def _scores(self, listed: Scored) -> Scores:
        if listed.is_whole:
            return self.head.scores_of(listed.logits)
        p, nodes = cast(ListedChances, Chances.of(self._tables(listed.logits.device), listed, 1)).proposals()
        return Proposals((p.clamp_min(1e-30).log() - (1 - p).clamp_min(1e-7).log()) / self._margin, nodes)

    def _truth(self, features: Tensor, target: Tensor) -> Labels | Shares:
        self._check_filled()
        return self._targets.read(target, features, at_least_float32(features.dtype))

    def _summed_loss(self, scores: Tensor, truth: Labels | Shares) -> Tensor:
        """The rows' weighted losses, added up."""
        tables, weights = self._tables(scores.device), self._column_weights.on(scores.device)
        if isinstance(truth, Labels):
            positives = tables.target_columns[truth.nodes]
            hinge = plain_hinge(scores, weights, positives)
            entropy = self._surprise(scores.gather(1, positives[:, -1:])).squeeze(1)
            return weighted_rows(hinge.add(entropy, alpha=self._ce_share), truth.weights).sum()
        beliefs = Beliefs(truth, tables)
        entropy = beliefs.as_target() * self._surprise(scores)
        losses = (beliefs.hinges(scores) * weights).add(entropy, alpha=self._ce_share).sum(1)
        return losses.masked_fill(truth.weights == 0, 0).sum()

    def _surprise(self, scores: Tensor) -> Tensor:
        """−log of the probability of each column's labels, whose log-odds are its score times the margin."""
        return F.softplus(scores * -self._margin)


class OvaCascade(_HingeCascade):
    """The paper's form: `CascadeHingeLoss` on one independent score per column.

    On a large tree the head and the loss are computed together, without storing the scores.
    `hidden`, `weight`, `label_smoothing`, `partial_labels` and `classes` are as for `Cascade`.
    """

    def __init__(self, in_features: int, tree: Hierarchy, *, hidden: int = 0, **options: Any) -> None:
        super().__init__(CascadeHead(in_features, tree), thresholds=None, hidden=hidden, **_known(options))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        if not self._is_large(features) or self._target_options or is_soft(target, features):
            return self.criterion(self.head(self.hidden(features)), target)
        return fused_cascade_loss(*self._operands(features), target, self.tree)

    def _to_decode(self, features: Tensor) -> Scores:
        if not self._is_large(features):
            return super()._to_decode(features)
        return blocked_proposals(*self._operands(features), self.tree)

    def _is_large(self, features: Tensor) -> bool:
        least = _FUSED_ON_CPU if features.is_cpu else _FUSED_ON_GPU
        return self.tree.num_scores >= least and not (torch.compiler.is_compiling() or is_transformed())

    def _operands(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.hidden(features) - self.head.center, self.head.weight, self.head.bias


class Softmax(Headed):
    """The head of `Cascade` trained with cross-entropy, with a fitted temperature and `MajorityDecoder`.

    `hidden`, `weight`, `label_smoothing`, `partial_labels` and `classes` are as for `Cascade`.
    """

    logit_scale: Tensor

    def __init__(
        self, in_features: int, tree: Hierarchy, *, hidden: int = 0, matches: int = 0, **options: Any
    ) -> None:
        head = CascadeHead(in_features - 2 * matches, tree, kind="coupled")
        super().__init__(head, hidden=hidden, matches=matches, **_known(options))
        self.decoder = MajorityDecoder(tree, classes=tree.labels)
        self._targets = Targets(tree, **self._target_options)
        self._add_buffer("logit_scale", torch.ones((), device="cpu"))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        tables, log_p = self._tables(features.device), self.label_logits(features).float().log_softmax(-1)
        truth = self._targets.read(target, features, log_p.dtype)
        if isinstance(truth, Labels):
            own = log_p.gather(1, torch.searchsorted(tables.labels, truth.nodes)[:, None])[:, 0]
            return weighted_mean(-weighted_rows(own, truth.weights).sum(), truth.weights)
        summed = (truth.exactly[:, tables.labels] * log_p).sum()
        if truth.within is not None:  # a partial label is right with the probability of its subtree
            shares, nodes = truth.within.max(1)
            inside = tables.ancestors[tables.labels].T[tables.levels[nodes]] == nodes[:, None]
            inside |= shares[:, None] == 0
            summed = summed + (shares * log_p.masked_fill(~inside, -torch.inf).logsumexp(1)).sum()
        return weighted_mean(-summed, truth.weights)

    def predict(self, features: Tensor) -> Tensor:
        return self.decoder((self.label_logits(features).float() * self.logit_scale).softmax(-1))

    def tune(self, batches: Batches) -> None:
        rows = [(features, self._exact(target)) for features, target in batches]
        self.logit_scale.fill_(fit_method_scale(self, rows))


def _known(options: dict[str, Any]) -> dict[str, Any]:
    if others := options.keys() - {"weight", "label_smoothing", "partial_labels", "classes"}:
        raise TypeError(f"there is no option {min(others)!r}")
    return options
