"""The losses as functions, and a linear head fused with the loss or the decoder."""

from hierloss._core.fused import blocked_proposals, fused_cascade_loss
from hierloss._core.loss import cascade_hinge_loss

__all__ = ["blocked_proposals", "cascade_hinge_loss", "fused_cascade_loss"]
