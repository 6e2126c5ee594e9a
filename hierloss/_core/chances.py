"""The probabilities of a tree's labels for some rows, and what follows from them for its nodes."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.decoder import Proposals, decide, majority_node, subtree_probabilities
from hierloss._core.shortlist import Scored
from hierloss._core.tables import Tables, take_columns


class Chances:
    """`p` is `[rows, classes]`, and `nodes` `[1, classes]`. A node's *mass* is that of its subtree."""

    def __init__(self, tables: Tables, nodes: Tensor, p: Tensor) -> None:
        self.tables, self.nodes, self.p = tables, nodes, p
        self._masses: Tensor | None = None

    @staticmethod
    def of(tables: Tables, listed: Scored, scale: Tensor | float) -> "Chances":
        """The softmax of a method's logits, times `scale`."""
        p = (listed.with_rest * scale).softmax(1)
        if listed.is_whole:
            return Chances(tables, tables.labels[None], p)
        return ListedChances(tables, tables.labels[listed.columns], p[:, :-1])

    def masses(self) -> Tensor:
        """`[rows, n]`: those of all nodes."""
        if self._masses is None:
            self._masses = subtree_probabilities(self.p, self.nodes, self.tables)
        return self._masses

    def mass(self, nodes: Tensor) -> Tensor:
        """Of each row's own `nodes`, `[rows, any]`."""
        return self.masses().gather(1, nodes)

    def branches(self) -> Tensor:
        """The masses of the nodes of level 1."""
        return take_columns(self.masses(), self.tables.at(1))

    def majority(self) -> Tensor:
        """Theorem 1's answers: each row's deepest node with a mass above ½."""
        return majority_node(self.masses(), self.tables)

    def under(self, nodes: Tensor) -> Tensor:
        """The mask of the classes that are at or under each row's node."""
        return self.tables.ancestors[self.nodes[0]].T[self.tables.levels[nodes]] == nodes[:, None]

    def classes_at(self, places: Tensor) -> Tensor:
        """The nodes at each row's own `places` in `p`."""
        return self.nodes.expand_as(self.p).gather(1, places)

    def squared_errors(self, target: Tensor) -> Tensor:
        """For each row, the squared error of each node's mass, times the edge above it, added up."""
        errors = self.masses() - torch.zeros_like(self.masses()).scatter_(
            1, self.tables.ancestors[target], 1.0
        )
        return errors.square() @ self.tables.lengths

    def with_known(self, known: Tensor, chance: Tensor) -> "Chances":
        """A row's `known` label, if it has one, gets this `chance`. The others share the rest as before."""
        is_known, applies = self.nodes == known[:, None], known[:, None] != self.tables.root
        others = self.p.masked_fill(is_known, 0)
        others = others / self._total(others).clamp_min(1e-30) * (1 - chance[:, None])
        mixed = torch.where(is_known, self._own_share(others, chance), others)
        return type(self)(self.tables, self.nodes, torch.where(applies, mixed, self.p))

    def softened(self, power: float) -> "Chances":
        """As from logits that are multiplied by `power`."""
        p = self.p**power
        return type(self)(self.tables, self.nodes, p / self._total(p, power).clamp_min(1e-12))

    def _total(self, p: Tensor, power: float = 1) -> Tensor:
        return p.sum(1, keepdim=True)

    def _own_share(self, others: Tensor, chance: Tensor) -> Tensor:
        return 1 - others.sum(1, keepdim=True)


class ListedChances(Chances):
    """Each row has its own few `nodes`. What their `p` leaves of 1 belongs to no node but the root."""

    def mass(self, nodes: Tensor) -> Tensor:
        above = self.tables.ancestors[self.nodes[:, None], self.tables.levels[nodes][..., None]]
        return ((above == nodes[..., None]) * self.p[:, None]).sum(2)

    def branches(self) -> Tensor:
        sums = self.p.new_zeros(self.p.shape[0], self.tables.starts[2])
        return sums.scatter_add(1, self.tables.ranks[self.tables.ancestors[self.nodes, 1]], self.p)[:, 1:]

    def majority(self) -> Tensor:
        return decide(self.proposals(), self.p.new_tensor(0.5), self.tables.root)

    def under(self, nodes: Tensor) -> Tensor:
        return self.tables.ancestors[self.nodes, self.tables.levels[nodes][:, None]] == nodes[:, None]

    def proposals(self) -> Proposals:
        """The likeliest class of each level's problem, with its probability."""
        nodes, masses = self._by_level
        best, places = masses.max(2, keepdim=True)
        return Proposals(best[..., 0], nodes.gather(2, places)[..., 0])

    def squared_errors(self, target: Tensor) -> Tensor:
        tables, (nodes, _) = self.tables, self._by_level
        levels, path = torch.arange(1, nodes.shape[1] + 1, device=nodes.device), tables.ancestors[target, 1:]
        edges = tables.lengths[nodes] * (tables.levels[nodes] == levels[:, None])
        squares = (edges * self._by_level[1] * self.p[:, None]).sum((1, 2))
        own_edges = tables.lengths[path] * (tables.levels[path] == levels)
        return squares + (own_edges * (1 - 2 * self.mass(path))).sum(1)

    def with_known(self, known: Tensor, chance: Tensor) -> Chances:
        """A known label that is not listed takes the place of the last."""
        is_missing = (known != self.tables.root) & (self.nodes != known[:, None]).all(1)
        last = F.pad(is_missing[:, None], (self.p.shape[1] - 1, 0))
        nodes, p = torch.where(last, known[:, None], self.nodes), self.p.masked_fill(last, 0)
        return Chances.with_known(ListedChances(self.tables, nodes, p), known, chance)

    @cached_property
    def _by_level(self) -> tuple[Tensor, Tensor]:
        """`[rows, h, listed]`: each label's anc_j, and the probability of the labels that share it."""
        nodes = self.tables.ancestors[self.nodes][..., 1:].transpose(1, 2)
        masses = [((x[..., None] == x[:, None]) * self.p[:, None]).sum(2) for x in nodes.unbind(1)]
        return nodes, torch.stack(masses, 1)

    def _total(self, p: Tensor, power: float = 1) -> Tensor:
        return p.sum(1, keepdim=True) + (1 - self.p.sum(1, keepdim=True)).clamp_min(0) ** power

    def _own_share(self, others: Tensor, chance: Tensor) -> Tensor:
        return chance[:, None]
