"""A module of the user's as an encoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from hierloss.encoders._encoder import Encoder, device_of, evaluating, to_device
from hierloss.encoders._numeric import LinearEncoder
from hierloss.encoders._whitening import WhitenedEncoder, Whitening

_WIDEST = 8192  # the whitening is a square matrix of this side


def as_encoder(module: nn.Module) -> Encoder:
    """`module`, wrapped unless it is built on one of hierloss's encoders."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"an encoder must be a torch.nn.Module, got {module!r:.80}")
    return module if isinstance(module, WhitenedEncoder | LinearEncoder) else OwnEncoder(module)


class OwnEncoder(WhitenedEncoder):
    """Gives `module` what it lacks of the contract, and its features the scale that the recipe assumes."""

    def __init__(self, module: nn.Module, out_features: int = 0) -> None:
        super().__init__()
        self.module, self.reads_text = module, getattr(module, "reads_text", False)
        self.out_features, self.whitening, self.dropout = out_features, Whitening(out_features), nn.Dropout(0)

    def prepare(self, inputs: Any) -> Any:
        return getattr(self.module, "prepare", super().prepare)(inputs)

    def fit_statistics(self, inputs: Any, target: Tensor) -> None:
        getattr(self.module, "fit_statistics", super().fit_statistics)(inputs, target)
        prepared, device = self.prepare_all(inputs), device_of(self)
        with evaluating(self), torch.no_grad():
            sample = self.module(to_device(prepared.batch(torch.arange(2)), device))
        if not isinstance(sample, Tensor) or sample.ndim != 2 or len(sample) != 2:
            got = (
                f"the shape {list(sample.shape)}"
                if isinstance(sample, Tensor)
                else f"a {type(sample).__name__}"
            )
            raise ValueError(f"the encoder must give a tensor [rows, features], but for 2 rows it gave {got}")
        if sample.shape[1] > _WIDEST:
            raise ValueError(
                f"the encoder gives {sample.shape[1]:,} features; pool them to {_WIDEST:,} or fewer"
            )
        self.out_features, self.whitening = sample.shape[1], Whitening(sample.shape[1]).to(device)
        if not self.frozen:  # training uses each batch's statistics, so the start must see the same features
            rows = torch.randperm(prepared.rows)[:1024]
            update_bn(
                ([to_device(prepared.batch(x), device)] for x in rows.tensor_split(len(rows) // 64 + 1)),
                self.module,
            )

    def raw(self, batch: Any) -> Tensor:
        return self.module(batch).float()
