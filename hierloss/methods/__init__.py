"""Every system for classifying into a tree, behind the one contract of `Method`."""

from hierloss.methods._cascade import Cascade, OvaCascade, Softmax
from hierloss.methods._method import Method, Root
from hierloss.methods._rivals import (
    AllVsAll,
    BepCascade,
    CsCascade,
    FlatOva,
    HsvmMargin,
    HsvmSlack,
    PlugIn,
    Ranking,
    TopDown,
)

__all__ = [
    "AllVsAll",
    "BepCascade",
    "Cascade",
    "CsCascade",
    "FlatOva",
    "HsvmMargin",
    "HsvmSlack",
    "Method",
    "OvaCascade",
    "PlugIn",
    "Ranking",
    "Root",
    "Softmax",
    "TopDown",
]
