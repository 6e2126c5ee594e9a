"""Another model's outputs that can be calibrated without an error, but are not what they are taken for."""

import torch
from torch import Tensor

from hierloss._core.checks import refuse_unless
from hierloss._core.hierarchy import Hierarchy

_ENOUGH_VALUES = 16  # fewer logits may sum to about 1 by chance, so then the sums must be exact
_GAIN_RATIO, _Z_SCORE = 4, 3.5  # how far the rows that exchanges mend must outnumber those that they spoil
_EXPECTED_RIGHT, _SHARE_RIGHT = 50, 0.02
_ADVICE = (
    "Give Hierarchy.from_classes or with_classes the classes in the order of the model's outputs, "
    "or give the node of each logit as classes="
)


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
