"""Linear heads on which to compare the fused path with the plain one."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss import Hierarchy
from hierloss.functional import cascade_hinge_loss, fused_cascade_loss
from tests.reference import grid_scores

# From every score active, through a mix of crowded and listed blocks, to only the labels' own paths.
OFFSETS = [8, -3, -6, -40]


class Problem(NamedTuple):
    features: Tensor
    weight: Tensor
    bias: Tensor
    target: Tensor
    tree: Hierarchy

    def to(self, *args):
        floats = (part.to(*args) for part in self[:3])
        return Problem(*floats, self.target.to(self.weight.to(*args).device), self.tree)

    def plain(self, **options):
        return self.run(lambda *head: cascade_hinge_loss(F.linear(*head), *self[3:], **options))

    def fused(self, **options):
        return self.run(lambda *head: fused_cascade_loss(*head, *self[3:], **options))

    def run(self, loss_of):
        """The loss and its three gradients, with a different weight on each of its values."""
        inputs = [part.detach().requires_grad_() for part in self[:3]]
        loss = loss_of(*inputs)
        grads = torch.autograd.grad(loss, inputs, grid_scores(1, *loss.shape, 1)[..., 0].to(loss) + 1 / 8)
        return loss, *(grad.to_dense() for grad in grads)


def problem(tree, rows=(70,), *, offset=-3, depth=4, seed=0):
    """Values on a grid, so that scores are exact, and often exactly at a hinge's corner."""
    chosen = torch.randint(len(tree.labels), rows, generator=torch.Generator().manual_seed(seed))
    target = tree.labels[chosen.flatten()]
    target[2::5] = -100
    return Problem(
        grid_scores(seed, *rows, depth),
        grid_scores(seed + 1, tree.num_scores, depth).mul(2).round() / 2,
        grid_scores(seed + 2, tree.num_scores) + offset,
        target.view(rows),
        tree,
    )


def wide_tree(fan=6, internal_labels=False):
    """Three even levels, and a leaf at each of the first two."""
    paths = {*product(map(str, range(fan)), repeat=3), ("a",), ("0", "b")}
    return Hierarchy.from_paths(paths, internal_labels=internal_labels)


def assert_as_accurate(found, plain, exact):
    """Each result may err about as much as plain PyTorch does at the same precision."""
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 1e-5 * truth.norm()
