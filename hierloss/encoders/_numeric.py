"""Encoders of numeric features: scaled, through hidden layers, or by their ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.special import ndtri
from torch import Tensor, nn

from hierloss._core.tensors import to_device
from hierloss.encoders._encoder import FEATURE_LENGTH, Encoder, Prepared

_KNOTS = 128


class LinearEncoder(Encoder):
    """Centres and scales the features, so that a method on top of it is a linear model.

    Dense columns are standardised. Sparse rows with more used columns than `components` are read as word
    counts: they get TF-IDF weights and unit length, and are projected on the training rows' leading
    singular directions. Either way, rows end with a root-mean-square length of 6.
    """

    _cpu_tables = ("columns", "idf", "projection")
    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        *,
        components: int = 1024,
        in_features: int = 0,
        used: int = 0,
        dense: bool = True,
    ) -> None:
        """`fit_statistics` finds all but `components`; a saved model gives them here."""
        super().__init__()
        self.options: dict[str, Any] = {}
        self._set_sizes(in_features=in_features, used=used, components=components, dense=dense)

    def _set_sizes(self, *, in_features: int, used: int, components: int, dense: bool) -> None:
        self.options |= {"in_features": in_features, "used": used, "components": components, "dense": dense}
        self.out_features = min(used, components)
        projected = used if used > components else 0
        self.columns = torch.arange(used)
        self.idf = torch.ones(projected)
        self.projection = torch.zeros(projected, self.out_features)
        self.register_buffer("mean", torch.zeros(self.out_features))
        self.register_buffer("scale", torch.ones(self.out_features))

    def fit_statistics(self, inputs: Any, target: Tensor) -> None:
        if inputs.ndim != 2:
            raise ValueError(f"features must have the shape [rows, features], got {list(inputs.shape)}")
        rows, width = inputs.shape
        if not sparse.issparse(inputs):
            self._set_sizes(in_features=width, used=width, components=width, dense=True)
        else:
            used, counts = np.unique(inputs.indices, return_counts=True)
            most = self.options["components"]
            components = min(most, rows) if len(used) > most else len(used)
            self._set_sizes(in_features=width, used=len(used), components=components, dense=False)
            self.columns.copy_(torch.from_numpy(used))
            if len(self.idf):
                from sklearn.utils.extmath import randomized_svd

                self.idf.copy_(torch.from_numpy(1 + np.log((1 + rows) / (1 + counts))))
                directions = randomized_svd(self._select(inputs), components, n_iter=2, random_state=0)[2]
                self.projection.copy_(torch.from_numpy(directions.T))
        variance, mean = torch.var_mean(self.prepare(inputs), 0, correction=0)
        if not variance.any():
            raise ValueError("every training row has the same features")
        scale = torch.ones_like(mean) if len(self.idf) else torch.where(variance > 0, variance.rsqrt(), 0)
        self.mean.copy_(mean)
        self.scale.copy_(scale * FEATURE_LENGTH / (variance * scale.square()).sum().sqrt())

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.scale

    def unfamiliarity(self, inputs: Any, features: Tensor) -> Tensor:
        """By how far each row is from the training rows' mean once it is scaled, and before any layers."""
        values = to_device(self.prepare(inputs), self.mean.device)
        return super().unfamiliarity(inputs, (values - self.mean) * self.scale).to(features.device)

    def built_with(self) -> dict[str, Any]:
        return _layers_of(self.options)

    def onnx_inputs(self) -> dict[str, Tensor]:
        return {"features": torch.zeros(3, self.options["in_features"])} if self.options["dense"] else {}

    def prepare_all(self, inputs: Any) -> Prepared:
        values = self.prepare(inputs)
        return Prepared(len(values), values.__getitem__, at_once=4096)

    def prepare(self, inputs: Any) -> Tensor:
        width = self.options["in_features"]
        is_dense = not sparse.issparse(inputs)
        inputs = np.asarray(inputs, dtype=np.float32) if is_dense else inputs
        if (is_dense or self.options["dense"]) and inputs.shape[1:] != (width,):
            raise ValueError(
                f"the model takes rows of {width} features, got shape {list(inputs.shape)}; "
                "give it the kind of file that it was trained on"
            )
        if is_dense:
            if not np.isfinite(inputs).all():
                raise ValueError("the features hold NaN or infinity")
            if not len(self.idf):
                return torch.from_numpy(inputs[:, self.columns.numpy()])
        rows = self._select(inputs)
        return torch.from_numpy(rows @ self.projection.numpy() if len(self.idf) else rows.toarray())

    def _select(self, values: Any) -> sparse.csr_array:
        """The columns seen in training, weighted if they are to be projected."""
        entries, columns = sparse.coo_array(values, dtype=np.float32), self.columns.numpy()
        place = np.searchsorted(columns, entries.col).clip(max=len(columns) - 1)
        seen = columns[place] == entries.col
        data, row, place = entries.data[seen], entries.row[seen], place[seen]
        if len(self.idf):
            data = np.sign(data) * np.log1p(np.abs(data)) * self.idf.numpy()[place]
            data /= np.sqrt(np.bincount(row, data**2).clip(1e-30))[row]
        return sparse.csr_array((data, (row, place)), shape=(entries.shape[0], len(columns)))


class MlpEncoder(LinearEncoder):
    """The same scaling, then `depth` hidden layers of `width` units."""

    def __init__(
        self,
        *,
        width: int = 512,
        depth: int = 2,
        dropout: float = 0.2,
        **scaling: Any,
    ) -> None:
        super().__init__(**scaling)
        self.options |= {"width": width, "depth": depth, "dropout": dropout}
        if self.out_features:
            self._add_layers()

    def fit_statistics(self, inputs: Any, target: Tensor) -> None:
        super().fit_statistics(inputs, target)
        self._add_layers()

    def _add_layers(self) -> None:
        width, self.layers = self.options["width"], nn.Sequential()
        for inputs in [self.out_features] + [width] * (self.options["depth"] - 1):
            self.layers.extend([nn.Linear(inputs, width), nn.GELU(), nn.Dropout(self.options["dropout"])])
        self.out_features = width

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.normalize(self.layers(super().forward(values)), dim=1) * FEATURE_LENGTH


class RankEncoder(Encoder):
    """Turns a value into the normal score of its rank among the training rows, and a missing one into 0.

    So skew, outliers and missing values do no harm. With a `depth`, that many hidden layers of `width` units
    follow, and training adds noise to the scores.
    """

    _cpu_tables = ("knots", "scores")
    knots: Tensor  # [features, _KNOTS]: some of a column's values, ascending
    scores: Tensor  # what each becomes

    def __init__(self, *, width: int = 0, depth: int = 0, dropout: float = 0.0, in_features: int = 0) -> None:
        super().__init__()
        self.options: dict[str, Any] = {"width": width, "depth": depth, "dropout": dropout}
        self._build(in_features)

    def _build(self, in_features: int) -> None:
        self.options["in_features"] = self.out_features = in_features
        self.knots = torch.zeros(in_features, _KNOTS)
        self.scores = torch.zeros(in_features, _KNOTS)
        self.layers = nn.Sequential()
        for _ in range(self.options["depth"] if in_features else 0):
            linear = nn.Linear(self.out_features, self.options["width"])
            self.layers.extend([linear, nn.GELU(), nn.Dropout(self.options["dropout"])])
            self.out_features = self.options["width"]

    def fit_statistics(self, inputs: Any, target: Tensor) -> None:
        if inputs.ndim != 2:
            raise ValueError(f"features must have the shape [rows, features], got {list(inputs.shape)}")
        self._build(inputs.shape[1])
        variance = 0.0
        for at, column in enumerate(inputs.T):
            if len(known := np.sort(column[np.isfinite(column)])) and known[0] < known[-1]:
                knots, scores = _normal_scores(known)
                self.knots[at], self.scores[at] = torch.from_numpy(knots), torch.from_numpy(scores)
                variance += np.interp(known, knots, scores).var()
        if not variance:
            raise ValueError("every training row has the same features")
        self.scores *= FEATURE_LENGTH / variance**0.5

    def prepare(self, inputs: Any) -> Tensor:
        values = np.asarray(inputs.toarray() if sparse.issparse(inputs) else inputs, np.float32)
        if values.shape[1:] != self.knots.shape[:1]:
            raise ValueError(
                f"the model takes rows of {len(self.knots)} features, got shape {list(values.shape)}"
            )
        if np.isinf(values).any():
            raise ValueError("the features hold infinity; a missing value is NaN")
        columns = map(np.interp, values.T, self.knots.numpy(), self.scores.numpy())
        return torch.from_numpy(np.where(np.isnan(values), 0, np.stack(list(columns), 1))).float()

    def prepare_all(self, inputs: Any) -> Prepared:
        values = self.prepare(inputs)
        return Prepared(len(values), values.__getitem__, at_once=4096)

    def forward(self, values: Tensor) -> Tensor:
        if self.training and len(self.layers):  # half of a column's standard deviation
            values = values + torch.randn_like(values) * (0.5 * FEATURE_LENGTH / values.shape[1] ** 0.5)
        return self.layers(values)

    def built_with(self) -> dict[str, Any]:
        return {"kind": "mlp", **_layers_of(self.options)} if self.options["depth"] else {"kind": "linear"}

    def onnx_inputs(self) -> dict[str, Tensor]:
        return {"features": torch.zeros(3, len(self.knots))}

    def onnx_features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """`prepare`'s interpolation, in steps that ONNX has."""
        values = inputs["features"].T
        passed = (values[..., None] >= self.knots[:, None]).sum(2)
        left, right = (passed - 1).clamp_min(0), passed.clamp_max(_KNOTS - 1)
        start, end = self.knots.gather(1, left), self.knots.gather(1, right)
        share = torch.where(end > start, (values - start) / (end - start), 0)
        scores = self.scores.gather(1, left) * (1 - share) + self.scores.gather(1, right) * share
        return self(torch.where(values.isnan(), 0, scores).T)


def _layers_of(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in ("width", "depth", "dropout") if key in options}


def _normal_scores(known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knots among sorted values, and their centred scores. Just two values lie 2 apart, however rare."""
    knots = known[np.linspace(0, len(known) - 1, _KNOTS).round().astype(int)]
    if len(np.unique(known)) == 2:
        scores = np.where(knots == known[0], -1.0, 1.0)
    else:
        scores = ndtri((known.searchsorted(knots) + known.searchsorted(knots, "right")) / (2 * len(known)))
    return knots, scores - np.interp(known, knots, scores).mean()
