"""Another model's outputs that can be calibrated without an error, but are not what they are taken for."""

import torch
from torch import Tensor

from hierloss._core.checks import refuse_unless
from hierloss._core.hierarchy import Hierarchy

_ENOUGH_VALUES = 16  # fewer logits may sum to about 1 by chance, so then the sums must be exact


def check_not_probabilities(logits: Tensor) -> None:
    """Refuse `[..., classes]` whose every row is a distribution."""
    if logits.numel() and logits.shape[-1] > 1:
        tolerance = 0.01 if logits.numel() >= _ENOUGH_VALUES else 1e-6
        off_one = (logits.detach().float().sum(-1) - 1).abs()
        refuse_unless(
            (logits < 0).any() | ~(off_one < tolerance).all(),
            "each row sums to 1, as probabilities do; pass logits, or p.clamp_min(1e-12).log()",
        )


def check_column_order(likeliest: Tensor, target: Tensor, tree: Hierarchy) -> None:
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
    commonest = (
        mended.mode().values
    )  # which is not counted, since it pays to call any answer a frequent class
    gained, lost = int((mended != commonest).sum()), int(((meant != target) & (likeliest == target)).sum())
    if gained > 4 * lost and gained - lost > 3.5 * (gained + lost) ** 0.5:
        said, true = tree.decode(torch.stack([likeliest[target == commonest].mode().values, commonest]))
        raise ValueError(
            f"the logits are not in the order that they are taken for: where the target is {true!r}, the "
            f"highest is mostly that of {said!r}. Build the tree with Hierarchy.from_classes or "
            "with_classes, or give the node of each logit as classes="
        )


def _exchanges(answers: Tensor, truth: Tensor, nodes: int) -> Tensor:
    """For each node as an answer, the node that it stands for.

    That is another if the two go together more than either does with any third, and if the other as an answer
    stands for yet another. A model that only mistakes one class for another shows no such chain.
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
