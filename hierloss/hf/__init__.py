"""A transformers model with a `Cascade` for its head, for the plain `Trainer`, PEFT and `pipeline`.

Importing this tells transformers how to open the model's folders, and gives every `Trainer` a callback that
acts on this model alone.
"""

from transformers import AutoConfig, AutoModelForSequenceClassification
from transformers.trainer import DEFAULT_CALLBACKS

from hierloss.hf._model import AutoModelForHierarchicalClassification, SavedConfig
from hierloss.hf._trainer import HeadStart, compute_metrics

__all__ = ["AutoModelForHierarchicalClassification", "compute_metrics"]

AutoConfig.register(SavedConfig.model_type, SavedConfig)
AutoModelForSequenceClassification.register(SavedConfig, AutoModelForHierarchicalClassification)
DEFAULT_CALLBACKS.append(HeadStart)  # type: ignore[arg-type]
