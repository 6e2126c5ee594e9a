"""A linear head fused with the loss or the decoder, so that `[rows, num_scores]` is never stored."""

from hierloss._core.fused.loss import fused_cascade_loss
from hierloss._core.fused.proposals import blocked_proposals

__all__ = ["blocked_proposals", "fused_cascade_loss"]
