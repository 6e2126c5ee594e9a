"""The contract that every encoder keeps, and its form for encoders whose features are whitened."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import safetensors.torch
import torch
from lightning_utilities import apply_to_collection
from scipy import sparse
from torch import Tensor, nn
from tqdm import tqdm

from hierloss._core.tensors import CPU, ONE_BLOCK, Blocks, to_device
from hierloss._data.inputs import count, take_inputs
from hierloss.encoders._cache import VectorCache

FEATURE_LENGTH = 6.0  # the typical length of a feature vector, for which the learning rates are set
OPTIONS, WEIGHTS = "options.json", "model.safetensors"  # in the folder of a saved encoder


class Labelled(NamedTuple):
    """Training rows with their labels."""

    inputs: Any
    labels: sparse.csr_array  # `[rows, labels]`: 1 for each label of a row, by the column of its logit
    is_title: np.ndarray  # the mask of the rows that are from the taxonomy


class Encoder(nn.Module):
    """Turns the inputs of some rows into features `[rows, out_features]`.

    To train with a model of your own, define `forward` and pass it to `hierloss.fit`. Override `prepare`,
    `fit_statistics` and `reads_text` where the defaults do not suit. A plain `nn.Module` does as well, and
    may have any of the three. The members after `embed` are what a run asks of it, and are not public.

    Examples:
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
    typo_share: float = 0.0  # of the training rows, which an epoch is to see mistyped
    matches: int = 0  # how many `Matches` its features end in
    _cpu_tables: tuple[str, ...] = ()  # attributes that only `prepare` reads: saved, but never on a device

    def prepare(self, inputs: Any) -> Any:
        """A batch of inputs as the argument of `forward`: a tensor, or a tuple or dict of tensors.

        `inputs` is a list of one column's cells, or an array or sparse matrix of several columns. By
        default they are stacked into one tensor of floats.
        """
        try:
            values = inputs.toarray() if sparse.issparse(inputs) else np.stack(list(map(np.asarray, inputs)))
            batch = torch.from_numpy(values.astype(np.float32))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"inputs such as {inputs[0]!r:.80} are not numbers of one shape; "
                "give the encoder a method prepare(inputs) that turns a list of them into a batch"
            ) from error
        return batch[:, None] if batch.ndim == 1 else batch

    def fit_statistics(self, inputs: Any, target: Tensor) -> None:
        """Learn from the training rows, once and before training, what gradients do not: a scaling, say.

        Keep the result in buffers, so that it is saved. `target` holds the rows' node ids. Of very many
        rows it gets a sample.
        """

    @property
    def frozen(self) -> bool:
        """Whether there is nothing to train, so that each row needs embedding only once."""
        return is_frozen(self)

    def embed(self, inputs: Any, device: torch.device = CPU) -> Tensor:
        """The features of all rows, in order and in evaluation mode, as float32 on `device`."""
        return self.whiten(self.embed_raw(inputs, device=device))

    # Many rows at once

    def prepare_all(self, inputs: Any) -> "Prepared":
        """All rows, ready to be cut into batches. By default each batch is prepared when it is asked for."""
        inputs = list(inputs) if isinstance(inputs, Sequence) else inputs
        return Prepared(count(inputs), lambda rows: self.prepare(take_inputs(inputs, rows.numpy())))

    def embed_raw(self, inputs: Any, cache: VectorCache | None = None, device: torch.device = CPU) -> Tensor:
        """`embed` before any whitening. `cache` is one that was opened with this encoder's `cache_key`."""
        if cache is None:
            return self._apply_to_all(self._raw, self.prepare_all(inputs), device)
        keys = [text.encode(errors="replace") for text in inputs]
        vectors = torch.empty(len(keys), self.out_features)
        missing = (~cache.read(keys, vectors)).nonzero()[:, 0].tolist()
        vectors[missing] = self.embed_raw([inputs[row] for row in missing])
        cache.write([keys[row] for row in missing], vectors[missing])
        return to_device(vectors, device)

    def cache_key(self) -> bytes | None:
        """What tells this encoder's vectors from any other's in the cache; None keeps them out of it."""
        if not self.reads_text:
            return None
        return digest_of([type(self).__qualname__, self.describe()], self.state_dict().values())

    def embed_with_signs(self, inputs: Any, device: torch.device) -> tuple[Tensor, Tensor]:
        """The rows' features and their `unfamiliarity`, on `device`."""
        features = self.embed(inputs, device)
        return features, self.unfamiliarity(inputs, features)

    def unfamiliarity(self, inputs: Any, features: Tensor) -> Tensor:
        """`[rows, 3]`: the length of each row's features, and its shares of unknown n-grams and words."""
        return nn.functional.pad(features.norm(dim=1, keepdim=True), (0, 2))

    def remarks_on(self, inputs: Any) -> list[str]:
        """What the user should know about how it reads these training rows."""
        return []

    def known_columns(self, inputs: Any) -> list[bool] | None:
        """For each other column, whether it knows any of these rows' values; None if it reads none."""
        return None

    # The whitening, which only a `WhitenedEncoder` has

    def is_settled(self) -> bool:
        """Whether its statistics and its whitening must stay, since a method may depend on them."""
        return False

    def fit_whitening(self, raw: Tensor, target: Tensor) -> None:
        """Fit it to the training rows' `embed_raw`."""

    def whiten(self, raw: Tensor) -> Tensor:
        return raw

    def settle(self) -> None:
        """From here on a method depends on the features as they are."""

    def use_mixed_precision(self, wanted: bool) -> None:
        """Follow a run's precision in `embed`, if that is worth it."""

    # The body, and the views around it that only `Views` has

    def get_body(self) -> "Encoder | None":
        """The part that has a learning rate of its own, and whose features are kept if it is frozen."""
        return self

    def prepare_around(self, body: Any, inputs: Any, *, training: bool = False) -> "Prepared":
        """`prepare_all` for several epochs, given the body's part of it."""
        return body

    def embed_around(self, body: Any, inputs: Any) -> tuple[Tensor, Tensor]:
        """The `unweighted` features, given the body's; and the `unfamiliarity`, for `weighed`."""
        return body, self.unfamiliarity(inputs, body)

    def weighed(self, unweighted: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
        """What `embed_with_signs` gives, from what `embed_around` gave."""
        return unweighted, signs

    def holds_means(self) -> bool:
        """Whether its state has the mean n-grams of each label's rows."""
        return False

    def drop_names(self) -> None:
        """Give no more `matches`."""

    def fit_titles(self, directions: Callable[[], Tensor]) -> None:
        """Follow the body: `directions()` are those of its features of each label's titles."""

    def unweighted(self, batch: Any) -> Tensor:
        """A batch's features before the views are weighed. The batch may be `Embedded` already."""
        return batch.features if isinstance(batch, Embedded) else self(batch)

    def view_by_view(self, unweighted: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Blocks]:
        """The rows to train on: those of each view alone, with their target and where they are not 0."""
        return unweighted, target, ONE_BLOCK

    def fit_trust(self, method: Any, unweighted: Tensor, target: Tensor, task: Any) -> None:
        """Find how far to trust each view, from validation rows."""

    def weighted_by_trust(self, unweighted: Tensor) -> Tensor:
        return unweighted

    def from_body_alone(self, features: Tensor) -> Tensor | None:
        """These features as they would be without the view beside the body; None if there is no such view."""
        return None

    # Saving

    def unchanging_state(self) -> list[Tensor]:
        """The tensors of its state that training leaves as they are."""
        body, parts = self.get_body(), [x for x in self.modules() if isinstance(x, Encoder)]
        tables = [getattr(part, name) for part in parts for name in part._cpu_tables]  # noqa: SLF001
        return tables + list(body.state_dict(keep_vars=True).values() if body and body.frozen else ())

    def describe(self) -> dict[str, Any]:
        """Plain values from which `rebuild` makes it again, but for its weights. By default its `options`."""
        return dict(getattr(self, "options", {}))

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        return cls(**description)

    def rebuilt_state(self) -> dict[str, Tensor] | None:
        """The state that fits `rebuild`'s encoder, if that is not its own."""
        return None

    def save_to(self, folder: Path) -> None:
        (folder / OPTIONS).write_text(json.dumps(self.describe()))
        save_tensors(self.state_dict(), folder / WEIGHTS)

    @classmethod
    def load_from(cls, folder: Path) -> Self:
        encoder = cls.rebuild(json.loads((folder / OPTIONS).read_bytes()))
        encoder.load_state_dict(load_tensors(folder / WEIGHTS))
        return encoder

    def built_with(self) -> dict[str, Any]:
        """The `encoder.*` settings that it was built with, and its `kind` if that is not its key."""
        return {}

    # ONNX

    def onnx_inputs(self) -> dict[str, Tensor]:
        """An example of each input of an exported graph, by name; none if it cannot be exported."""
        return {}

    def onnx_features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self(inputs["features"])

    def onnx_metadata(self) -> dict[str, str]:
        """What the graph's caller needs in order to make its inputs."""
        return {}

    @property
    def embedding_dtype(self) -> torch.dtype:
        """What `embed` computes in on the present device."""
        return fast_dtype(device_of(self)) if self.mixed_precision else torch.float32

    def _raw(self, batch: Any) -> Tensor:
        return self(batch)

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


def save_tensors(tensors: Mapping[str, Any], file: Path) -> None:
    if others := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
        raise ValueError(f"cannot save {others[0]!r}: a model folder holds only tensors")
    untied, stored = {}, set[int]()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        is_shared = storage.data_ptr() in stored or storage.nbytes() != tensor.nbytes
        untied[name] = tensor.to("cpu", copy=is_shared).contiguous()
        stored.add(storage.data_ptr())
    safetensors.torch.save_file(untied, file)


def load_tensors(file: Path) -> dict[str, Tensor]:
    """Read, not mapped: Windows cannot replace a folder while one of its files is mapped."""
    return safetensors.torch.load(file.read_bytes())


def digest_of(settings: object, tensors: Iterable[Tensor]) -> bytes:
    digest = blake2b(json.dumps(settings, sort_keys=True, default=str).encode())
    for tensor in tensors:
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.digest()


def fast_dtype(device: torch.device) -> torch.dtype:
    """The half precision that suits a GPU; float32 for the CPU and for Apple's GPUs."""
    if device.type in ("cpu", "mps"):
        return torch.float32
    has_bfloat16 = torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def cpu_has_bfloat16() -> bool:
    """Whether its products are quicker than those of float32. Other CPUs emulate them, slowly."""
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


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


class WhitenedEncoder(Encoder):
    """An encoder whose `_raw` features go through a whitening, and in training through dropout.

    The whitening is fitted to the training rows' raw features, which may first be cached or shared out.
    """

    whitening: "Whitening"
    dropout: nn.Dropout
    mixed_precision = True

    def forward(self, batch: Any) -> Tensor:
        return self.dropout(self.whitening(self._raw(batch)))

    def unweighted(self, batch: Any) -> Tensor:
        return self.dropout(batch.features) if isinstance(batch, Embedded) else self(batch)

    def is_settled(self) -> bool:
        return bool(self.whitening.fitted)

    def fit_whitening(self, raw: Tensor, target: Tensor) -> None:
        self.whitening.fit(raw, target)

    def whiten(self, raw: Tensor) -> Tensor:
        return self.whitening(raw)

    def settle(self) -> None:
        self.whitening.fitted.fill_(True)

    def use_mixed_precision(self, wanted: bool) -> None:
        self.mixed_precision = wanted

    def _raw(self, batch: Any) -> Tensor:
        raise NotImplementedError


class Whitening(nn.Module):
    """Centres features and multiplies them by (S + mean eigenvalue)^-½, for S the scatter within labels.

    That plays down what varies among the rows of a label, so the class means are a better start. Fitted
    or not, it scales features of length about 1 to length about 6.
    """

    center: Tensor
    matrix: Tensor
    fitted: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(features))
        self.register_buffer("matrix", torch.eye(features) * FEATURE_LENGTH)
        self.register_buffer("fitted", torch.tensor(0.0))  # no bool, which could not be averaged

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.center.to(features.device)) @ self.matrix.to(features.device)

    def fit(self, features: Tensor, target: Tensor, scale: Tensor | None = None) -> None:
        """`scale` has a factor for each feature, which is applied first."""
        scale = torch.ones(features.shape[1]) if scale is None else scale
        _, labels, counts = target.unique(return_inverse=True, return_counts=True)
        sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, labels, features)
        means = sums / counts[:, None]
        center = features.mean(0)
        within, total = (_scatter(features - mean) * scale.outer(scale) for mean in (means[labels], center))
        variances, directions = torch.linalg.eigh(within)
        matrix = directions * (variances + variances.mean() + 1e-6).rsqrt() @ directions.T
        length = (matrix @ total @ matrix).trace().clamp_min(1e-6).sqrt()
        self.center.copy_(center)
        self.matrix.copy_(scale[:, None] * matrix * FEATURE_LENGTH / length)
        self.fitted.fill_(True)


def _scatter(rows: Tensor) -> Tensor:
    return (rows.T @ rows).double() / len(rows)
