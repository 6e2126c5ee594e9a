"""The contract that every encoder keeps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from scipy import sparse
from torch import Tensor, nn
from tqdm import tqdm

from hierloss._core.tensors import CPU, to_device

FEATURE_LENGTH = 6.0  # the typical length of a feature vector, for which the learning rates are set


class Encoder(nn.Module):
    """Turns the inputs of some rows into features `[rows, out_features]`.

    To train with a model of your own, define `forward` and pass it to `hierloss.fit`. Override `prepare`,
    `fit_statistics` and `reads_text` where the defaults do not suit. A plain `nn.Module` does as well, and
    may have any of the three.

    >>> class Lengths(Encoder):
    ...     def prepare(self, inputs):
    ...         return torch.tensor([[float(len(name))] for name in inputs])
    ...
    ...     def forward(self, batch):
    ...         return batch.log1p()
    >>> Lengths().embed(["a.wav", "bc.wav"]).shape
    torch.Size([2, 1])
    """

    out_features: int  # `fit` finds this out by itself
    reads_text: bool = False  # whether the inputs are prose, whose case and spacing mean little
    mixed_precision: bool = False  # whether `embed` runs in half precision on a GPU
    _cpu_tables: tuple[str, ...] = ()  # attributes that only `prepare` reads: saved, but never on a device

    def prepare(self, inputs: Any) -> Any:
        """A batch of inputs as the argument of `forward`: a tensor, or a tuple or dict of tensors.

        `inputs` is a list of one column's cells, or an array or sparse matrix of several columns. By
        default they are stacked into one tensor of floats.
        """
        try:
            values = (
                inputs.toarray() if sparse.issparse(inputs) else np.stack([np.asarray(x) for x in inputs])
            )
            batch = torch.from_numpy(values.astype(np.float32))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"inputs such as {inputs[0]!r:.80} are not numbers of one shape; "
                "give the encoder a method prepare(inputs) that turns a list of them into a batch"
            ) from error
        return batch[:, None] if batch.ndim == 1 else batch

    def fit_statistics(self, inputs: Any, target: Tensor) -> None:
        """Learn from the training rows, once and before training, what gradients do not: a scaling, say.

        Keep the result in buffers, so that it is saved. `target` holds the rows' node ids.
        """

    @property
    def frozen(self) -> bool:
        """Whether there is nothing to train, so that each row needs embedding only once."""
        return is_frozen(self)

    def prepare_all(self, inputs: Any) -> "Prepared":
        """All rows, ready to be cut into batches. By default each batch is prepared when it is asked for."""
        if isinstance(inputs, list):
            return Prepared(len(inputs), lambda rows: self.prepare([inputs[row] for row in rows.tolist()]))
        return Prepared(inputs.shape[0], lambda rows: self.prepare(inputs[rows.numpy()]))

    def embed(self, inputs: Any, device: torch.device = CPU) -> Tensor:
        """The features of all rows, in order and in evaluation mode, as float32 on `device`."""
        return self.embed_prepared(self.prepare_all(inputs), device)

    def embed_prepared(self, prepared: "Prepared", device: torch.device = CPU) -> Tensor:
        return self._apply_to_all(self, prepared, device)

    @property
    def embedding_dtype(self) -> torch.dtype:
        """What `embed` computes in on the present device."""
        return fast_dtype(device_of(self)) if self.mixed_precision else torch.float32

    def _apply_to_all(
        self, function: Callable[[Any], Tensor], prepared: "Prepared", device: torch.device
    ) -> Tensor:
        results = torch.empty(0, getattr(self, "out_features", 0), device=device)
        for rows, batch in self._apply_in_batches(function, prepared, torch.arange(prepared.rows)):
            results = results if len(results) else results.new_empty(prepared.rows, batch.shape[1])
            results[to_device(rows, device)] = to_device(batch, device)
        return results

    def _apply_in_batches(
        self, function: Callable[[Any], Tensor], prepared: "Prepared", rows: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the `rows` at a time, and what `function` makes of them on the encoder's device."""
        device, dtype = device_of(self), self.embedding_dtype
        with progress("Embedding", len(rows), shown=len(rows) > 64) as advance, evaluating(self):
            for batch in prepared.cut(rows, device):
                inputs = batch_to(prepared.batch(batch), device)
                result = _computed_in(dtype, device, function, inputs)
                if dtype == torch.float16 and not result.isfinite().all():  # T5, for one, overflows
                    result = _computed_in(torch.float32, device, function, inputs)
                advance(len(batch))
                yield batch, result

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination |= {prefix + name: getattr(self, name) for name in self._cpu_tables}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """For the time of loading the tables are buffers, so that torch checks them as it does any."""
        for name in self._cpu_tables:
            self.register_buffer(name, vars(self).pop(name))
        super()._load_from_state_dict(state, prefix, *arguments)
        for name in self._cpu_tables:
            vars(self)[name] = cast(Tensor, self._buffers.pop(name)).cpu()


class Embedded(NamedTuple):
    """A batch's inputs that a frozen encoder has already turned into features."""

    features: Tensor


class Prepared:
    """Rows from which `batch(row numbers)` makes an argument for `forward`.

    Where rows differ in length, `lengths` lets those that are alike share a batch, which saves padding.
    """

    def __init__(
        self, rows: int, batch: Callable[[Tensor], Any], *, lengths: Tensor | None = None, at_once: int = 64
    ) -> None:
        self.rows, self.batch, self.lengths, self._at_once = rows, batch, lengths, at_once
        self.unknown: Tensor | None = None  # of texts whose n-grams were read: `Spelling.unknown_shares`

    @staticmethod
    def of(features: Tensor) -> "Prepared":
        """Rows that are embedded already."""
        return Prepared(len(features), lambda rows: Embedded(features[to_device(rows, features.device)]))

    def cut(self, rows: Tensor, device: torch.device) -> Sequence[Tensor]:
        """`rows` in batches for embedding: the longest first, with as many tokens as suit the device."""
        if self.lengths is None:
            return rows.split(self._at_once) if len(rows) else []
        tokens, batches = 2048 if device.type == "cpu" else 32768, []
        rows = rows[self.lengths[rows].argsort(descending=True, stable=True)]
        while len(rows):
            size = max(1, tokens // int(self.lengths[rows[0]]))
            batches.append(rows[:size])
            rows = rows[size:]
        return batches


def fast_dtype(device: torch.device) -> torch.dtype:
    """The half precision that suits a GPU; float32 for the CPU and for Apple's GPUs."""
    if device.type in ("cpu", "mps"):
        return torch.float32
    has_bfloat16 = torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def _computed_in(
    dtype: torch.dtype, device: torch.device, function: Callable[[Any], Tensor], inputs: Any
) -> Tensor:
    with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        return function(inputs).float()


def is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), CPU)


def batch_to(batch: Any, device: torch.device) -> Any:
    """A tensor, or a tuple, list or dict of them, on `device`."""
    return apply_to_collection(batch, Tensor, to_device, device)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode for a while."""
    if not any(part.training for part in module.modules()):
        yield
        return
    training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(training)


@contextmanager
def progress(title: str, rows: int, *, shown: bool) -> Iterator[Callable[[int], Any]]:
    """A call that counts rows as done. A bar appears on a terminal, if they take a while."""
    if not shown:
        yield lambda done: None
        return
    with tqdm(total=rows, desc=title, unit=" rows", leave=False, delay=3, disable=None) as bar:
        yield bar.update
