"""The losses as functions."""

from hierloss._core.loss import cascade_hinge_loss

__all__ = ["cascade_hinge_loss"]
