"""The cascade hinge loss and its decoder, on either kind of head."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from hierloss._calibration.temperature import fit_logit_scale
from hierloss._core.checks import at_least_float32, check_rows, check_width
from hierloss._core.decoder import CascadeDecoder
from hierloss._core.fused import blocked_proposals, fused_cascade_loss
from hierloss._core.fused.coupled import CoupledStep
from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.log_odds import cross_entropy_of
from hierloss._core.loss import CascadeHingeLoss, Scores, row_losses, weighted_mean
from hierloss._core.majority import MajorityDecoder
from hierloss._core.targets import Labels, Shares, is_soft
from hierloss._core.wide import is_eager_cpu, is_transformed
from hierloss.methods._headed import Headed
from hierloss.methods._method import Batches

# The width from which the scores are not stored. The fused loss waits for a GPU, so it must save more there.
_FUSED_ON_CPU, _FUSED_ON_GPU = 1_000, 50_000


class _HingeCascade(Headed):
    def __init__(self, head: CascadeHead, thresholds: float | None, **options: Any) -> None:
        super().__init__(head, **options)
        self.criterion = CascadeHingeLoss(head.tree, **self._target_options)
        self.decoder = CascadeDecoder(head.tree, thresholds=thresholds)

    def predict(self, features: Tensor) -> Tensor:
        return self.decoder(self._to_decode(features))

    @torch.no_grad()
    def tune(self, batches: Batches) -> None:
        self.decoder.tune_batches((self._to_decode(x), self._checked(target)) for x, target in batches)

    def _checked(self, target: Tensor) -> Tensor:
        target = self._exact(target)
        if not torch.isin(target[target != -100], self._tables(target.device).labels).all():
            warnings.warn("tune got targets that are no labels; are they class indices?", stacklevel=2)
        return target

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
        weight: As for `CascadeHingeLoss`, and so are the others and soft targets.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> head, features = Cascade(8, tree), torch.zeros(2, 8)
    >>> head.loss(features, tree.encode(["a", "c"])).backward()
    >>> tree.decode(head.predict(features))
    ['b', 'b']
    """

    def __init__(
        self,
        in_features: int,
        tree: Hierarchy,
        *,
        hidden: int = 0,
        margin: float = 2.0,
        cross_entropy: float = 0.5,
        weight: Sequence[float] | Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        partial_labels: bool = False,
    ) -> None:
        if not 0 <= cross_entropy <= 1:
            raise ValueError(f"cross_entropy is a share from 0 to 1, got {cross_entropy!r}")
        super().__init__(
            CascadeHead(in_features, tree, kind="coupled", margin=margin),
            thresholds=0.25,
            hidden=hidden,
            margin=margin,
            cross_entropy=cross_entropy,
            weight=weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            partial_labels=partial_labels,
        )
        self._margin, self._ce_share = margin, cross_entropy
        self._step = CoupledStep(tree, margin, cross_entropy)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        check_width(features, self.in_features, "in_features")
        self._tables(features.device)
        truth = self.criterion.targets.read(target, features, at_least_float32(features.dtype))
        rows, weight = self.hidden(features).reshape(-1, self.in_features), self.head.weight
        quick = (
            is_eager_cpu(rows)
            and len(rows)
            and type(weight) is nn.Parameter
            and not torch.is_autocast_enabled("cpu")
        )
        if quick and isinstance(truth, Labels) and rows.dtype == weight.dtype == truth.weights.dtype:

            def plain(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
                state = {"weight": weight, "bias": bias, "center": torch.zeros_like(self.head.center)}
                return self._summed_loss(functional_call(self.head, state, rows), truth)

            summed = self._step.loss(rows - self.head.center, weight, self.head.bias, truth, plain)
        else:
            summed = self._summed_loss(self.head(rows), truth)
        return weighted_mean(summed, truth.weights)

    @torch.no_grad()
    def tune(self, batches: Batches) -> None:
        """Fit a temperature, and set the thresholds that come closest to Theorem 1's answers under it.

        So one number is fitted to the targets. A few hundred rows are too few to fit one for each level.
        """
        rows = []
        for features, target in batches:
            check_rows(features, target)
            rows.append((features.reshape(-1, features.shape[-1]), self._checked(target).flatten()))
        scale, majority = (
            fit_logit_scale(self.tree.labels, self.label_logits, rows),
            MajorityDecoder(self.tree),
        )
        counted = (features[target != -100] for features, target in rows)
        self.decoder.tune_batches(
            (self._to_decode(x), majority((scale * self.label_logits(x).float()).softmax(-1)))
            for x in counted
        )

    def _summed_loss(self, scores: Tensor, truth: Labels | Shares) -> Tensor:
        λ = truth.weights.new_full([self.tree.height], (1 - self._ce_share) / self.tree.height)
        entropy = cross_entropy_of(scores.to(λ.dtype), self._margin, truth, self.tree)
        return row_losses(scores, truth, self.tree, λ).sum() + self._ce_share * entropy.sum()


class OvaCascade(_HingeCascade):
    """The paper's form: `CascadeHingeLoss` on one independent score per column.

    On a large tree the head and the loss are computed together, without storing the scores.
    """

    def __init__(
        self, in_features: int, tree: Hierarchy, *, hidden: int = 0, partial_labels: bool = False
    ) -> None:
        super().__init__(
            CascadeHead(in_features, tree), thresholds=None, hidden=hidden, partial_labels=partial_labels
        )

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
