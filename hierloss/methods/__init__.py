"""Every system for classifying into a tree, behind the one contract of `Method`."""

from hierloss.methods._cascade import Cascade, OvaCascade
from hierloss.methods._method import Method
from hierloss.methods._softmax import Softmax

__all__ = ["Cascade", "Method", "OvaCascade", "Softmax"]

# Configs and saved models name a method by its key here, so a key is never changed or removed.
_METHODS: dict[str, type[Method]] = {"cascade": Cascade, "ova_cascade": OvaCascade, "softmax": Softmax}
