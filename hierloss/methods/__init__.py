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

# Configs and saved models name a method by its key here, so a key is never changed or removed.
_METHODS: dict[str, type[Method]] = {
    "cascade": Cascade,
    "ova_cascade": OvaCascade,
    "softmax": Softmax,
    "root": Root,
    "flat_ova": FlatOva,
    "hsvm_margin": HsvmMargin,
    "hsvm_slack": HsvmSlack,
    "plug_in": PlugIn,
    "cs_cascade": CsCascade,
    "bep_cascade": BepCascade,
    "top_down": TopDown,
    "all_vs_all": AllVsAll,
    "ranking": Ranking,
}
