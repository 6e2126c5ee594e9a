"""Whether a row is unlike anything in training, in which case its confidence means little."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hierloss._core.tensors import to_device
from hierloss.encoders import Encoder
from hierloss.encoders._numeric import LinearEncoder
from hierloss.encoders._views import Views

_FALSE_ALARMS = 0.015  # the share of ordinary texts that count as unfamiliar, at most
_LEAST_LIMIT = 2.0  # in standard deviations, for rows that are all much alike
_LEAST_SPREAD = 0.05  # of a sign that hardly varies, such as the unknown words of a small vocabulary


class Familiarity(NamedTuple):
    """The limits of ordinary rows, from some that the model was not trained on.

    A text is unfamiliar if three signs together are high: its unknown n-grams, its unknown words, and how
    little its best label stands out. Any row is if its features are twice as long as ordinary rows' get.
    """

    mean: Tensor  # of each sign
    spread: Tensor
    limit: Tensor  # on the sum of the standardised signs
    longest: Tensor

    @staticmethod
    def of(signs: Tensor, *, of_texts: bool) -> "Familiarity":
        """`signs` are those of `with_lead`."""
        signs = signs[:: 1 + len(signs) // 100_000]
        lengths, others = signs[:, 0], signs[:, 1:]
        mean, spread = others.mean(0), others.std(0, correction=0).clamp_min(_LEAST_SPREAD)
        limit = ((others - mean) / spread).sum(1).quantile(1 - _FALSE_ALARMS, interpolation="higher")
        limit = limit.clamp_min(_LEAST_LIMIT) if of_texts else torch.tensor(torch.inf)
        return Familiarity(mean, spread, limit, 2 * lengths.quantile(0.999, interpolation="higher"))

    def is_exceeded(self, signs: Tensor) -> Tensor:
        mean, spread, limit, longest = (to_device(x, signs.device) for x in self)
        return (((signs[:, 1:] - mean) / spread).sum(1) > limit) | ~(signs[:, 0] <= longest)


def embed_with_signs(encoder: Encoder, inputs: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows' features and their `signs_of`, on `device`."""
    if isinstance(encoder, Views):
        prepared = encoder.prepare_embedded(inputs, device)
        features, unknown = encoder.embed_prepared(prepared, device), prepared.unknown
    else:
        features, unknown = encoder.embed(inputs, device), None
    return features, signs_of(encoder, inputs, features, unknown)


def signs_of(encoder: Encoder, inputs: Any, features: Tensor, unknown: Tensor | None = None) -> Tensor:
    """`[rows, 3]`: the length of each row's features, and its shares of unknown n-grams and words.

    Those shares are counted here unless they are given.
    """
    signs = features.new_zeros(len(features), 3)
    if len(features):
        signs[:, 0] = encoder.lengths(inputs) if isinstance(encoder, LinearEncoder) else features.norm(dim=1)
    if isinstance(encoder, Views) and encoder.spelling:
        unknown = encoder.spelling.unknown_shares(inputs) if unknown is None else unknown
        signs[:, 1:] = to_device(unknown, signs.device)
    return signs


def with_lead(signs: Tensor, logits: Tensor) -> Tensor:
    """`signs_of`, and as a fourth minus the lead of the best logit over the mean."""
    return torch.cat([signs, (logits.mean(1) - logits.amax(1))[:, None]], 1)
