"""Encoders of numeric features, dense or sparse."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from hierloss._core.tensors import to_device
from hierloss._settings import MlpEncoderSettings as Defaults
from hierloss.encoders._encoder import FEATURE_LENGTH, Encoder, Prepared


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
        components: int = Defaults.components,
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
            components = (
                min(self.options["components"], rows) if len(used) > self.options["components"] else len(used)
            )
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

    def lengths(self, inputs: Any) -> Tensor:
        """How far each row is from the training rows' mean, once scaled."""
        return ((to_device(self.prepare(inputs), self.mean.device) - self.mean) * self.scale).norm(dim=1)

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
        width: int = Defaults.width,
        depth: int = Defaults.depth,
        dropout: float = Defaults.dropout,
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
