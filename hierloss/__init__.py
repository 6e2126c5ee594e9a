"""Classification into a tree of labels that answers as deeply as it can be trusted to."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hierloss._calibration.calibrator import Calibrator as Calibrator
    from hierloss._classifier.classifier import Classifier as Classifier
    from hierloss._core.decoder import CascadeDecoder as CascadeDecoder
    from hierloss._core.decoder import MajorityDecoder as MajorityDecoder
    from hierloss._core.graph import LabelGraph as LabelGraph
    from hierloss._core.graph_modules import GraphDecoder as GraphDecoder
    from hierloss._core.graph_modules import GraphHead as GraphHead
    from hierloss._core.graph_modules import GraphHingeLoss as GraphHingeLoss
    from hierloss._core.graph_modules import GraphLogisticLoss as GraphLogisticLoss
    from hierloss._core.head import CascadeHead as CascadeHead
    from hierloss._core.hierarchy import Hierarchy as Hierarchy
    from hierloss._core.loss import CascadeHingeLoss as CascadeHingeLoss
    from hierloss._core.template import CascadeTemplate as CascadeTemplate
    from hierloss._office.check import check as check
    from hierloss._office.merge import merge as merge
    from hierloss._office.month import summarize_month as summarize_month
    from hierloss._office.review import review as review
    from hierloss.methods import Cascade as Cascade
    from hierloss.training._fit import fit as fit

_HOMES = {
    "Calibrator": "_calibration.calibrator",
    "Cascade": "methods",
    "CascadeDecoder": "_core.decoder",
    "CascadeHead": "_core.head",
    "CascadeHingeLoss": "_core.loss",
    "CascadeTemplate": "_core.template",
    "Classifier": "_classifier.classifier",
    "GraphDecoder": "_core.graph_modules",
    "GraphHead": "_core.graph_modules",
    "GraphHingeLoss": "_core.graph_modules",
    "GraphLogisticLoss": "_core.graph_modules",
    "Hierarchy": "_core.hierarchy",
    "LabelGraph": "_core.graph",
    "MajorityDecoder": "_core.decoder",
    "check": "_office.check",
    "fit": "training._fit",
    "merge": "_office.merge",
    "review": "_office.review",
    "summarize_month": "_office.month",
}
_SUBPACKAGES = ("encoders", "functional", "hf", "io", "methods", "metrics", "serving", "sklearn", "training")
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(_import_module(f"hierloss.{_HOMES[name]}"), name)
        if name in _SUBPACKAGES:
            return _import_module(f"hierloss.{name}")
        raise AttributeError(f"module 'hierloss' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*_HOMES, *_SUBPACKAGES]
