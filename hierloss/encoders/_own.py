"""A module of the user's as an encoder."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from hierloss.encoders._encoder import Encoder, Prepared, batch_to, device_of, evaluating, is_frozen
from hierloss.encoders._numeric import LinearEncoder, MlpEncoder
from hierloss.encoders._text import TextEncoder
from hierloss.encoders._whitening import WhitenedEncoder, Whitening

_WIDEST = 8192  # the whitening is a square matrix of this side


def as_encoder(module: nn.Module) -> Encoder:
    """`module`, wrapped unless it is built in. A subclass is wrapped too, as it may change anything."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"an encoder must be a torch.nn.Module, got {module!r:.80}")
    built_in = type(module) in (TextEncoder, LinearEncoder, MlpEncoder, OwnEncoder)
    return module if built_in and isinstance(module, Encoder) else OwnEncoder(module)


class OwnEncoder(WhitenedEncoder):
    """Gives `module` what it lacks of the contract, and its features the scale that the recipe assumes."""

    def __init__(self, module: nn.Module, out_features: int = 0) -> None:
        super().__init__()
        self.module, self.reads_text = module, getattr(module, "reads_text", False)
        self.out_features, self.whitening, self.dropout = out_features, Whitening(out_features), nn.Dropout(0)

    def prepare(self, inputs: Any) -> Any:
        return getattr(self.module, "prepare", super().prepare)(inputs)

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in evaluation mode, or a pretrained BatchNorm would still change."""
        super().train(mode)
        for part in self.module.modules():
            if any(True for _ in part.parameters()) and is_frozen(part):
                part.eval()
        return self

    def fit_statistics(self, inputs: Any, target: Tensor) -> None:
        getattr(self.module, "fit_statistics", super().fit_statistics)(inputs, target)
        prepared = self.prepare_all(inputs)
        with evaluating(self), torch.no_grad():
            sample = self.module(batch_to(prepared.batch(torch.arange(2)), device_of(self)))
        if not isinstance(sample, Tensor):
            raise ValueError(
                f"the encoder must give a tensor [rows, features], not a {type(sample).__name__}"
            )
        if sample.ndim != 2 or len(sample) != 2 or sample.shape[1] > _WIDEST:
            raise ValueError(
                f"the encoder must give [rows, features], with at most {_WIDEST:,} features, "
                f"but for 2 rows it gave the shape {list(sample.shape)}; pool or flatten it"
            )
        self.out_features, self.whitening = sample.shape[1], Whitening(sample.shape[1]).to(sample.device)
        if not self.frozen:
            self._fit_batch_norms(prepared)

    @torch.no_grad()
    def _fit_batch_norms(self, prepared: Prepared) -> None:
        """Give each BatchNorm the rows' statistics, so that the start sees features as training will."""
        norms: list[Any] = [
            m for m in self.train().modules() if m.training and getattr(m, "track_running_stats", False)
        ]
        momenta, rows = [norm.momentum for norm in norms], torch.randperm(prepared.rows)[:1024]
        for seen, batch in enumerate(rows.tensor_split(len(rows) // 64 + 1) if norms else (), 1):
            for norm in norms:
                norm.momentum = 1 / seen  # which makes the running statistics a plain mean
            self.module(batch_to(prepared.batch(batch), device_of(self)))
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum

    def raw(self, batch: Any) -> Tensor:
        return torch.atleast_2d(self.module(batch)).float()  # a `squeeze()` drops the axis of a single row
