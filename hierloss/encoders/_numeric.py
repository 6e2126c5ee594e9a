"""Encoders of numeric features, dense or sparse."""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from scipy import sparse
from torch import Tensor, nn

from hierloss.encoders._encoder import FEATURE_LENGTH, Encoder


class LinearEncoder(Encoder):
    """Centres and scales the features, so that a method on top of it is a linear model.

    Dense columns are standardised. Sparse rows with more used columns than `components` are read as word
    counts: they get TF-IDF weights and unit length, and are projected on the training rows' leading
    singular directions. Either way, rows end with a root-mean-square length of 6.
    """

    columns: Tensor
    idf: Tensor
    projection: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, *, in_features: int, used: int, components: int, dense: bool) -> None:
        super().__init__()
        self._options = {"in_features": in_features, "used": used, "components": components, "dense": dense}
        self.out_features = min(used, components)
        projected = used if used > components else 0
        self.register_buffer("columns", torch.arange(used))
        self.register_buffer("idf", torch.ones(projected))
        self.register_buffer("projection", torch.zeros(projected, self.out_features))
        self.register_buffer("mean", torch.zeros(self.out_features))
        self.register_buffer("scale", torch.ones(self.out_features))

    @classmethod
    def fit(cls, values: Any, *, components: int = 1024, **options: Any) -> Self:
        """An encoder with the scaling of these training rows."""
        rows, width = values.shape
        if not sparse.issparse(values):
            encoder = cls(in_features=width, used=width, components=width, dense=True, **options)
        else:
            used, counts = np.unique(values.indices, return_counts=True)
            components = min(components, rows) if len(used) > components else len(used)
            encoder = cls(in_features=width, used=len(used), components=components, dense=False, **options)
            encoder.columns.copy_(torch.from_numpy(used))
            if len(encoder.idf):
                from sklearn.utils.extmath import randomized_svd

                encoder.idf.copy_(torch.from_numpy(1 + np.log((1 + rows) / (1 + counts))))
                directions = randomized_svd(encoder._select(values), components, n_iter=2, random_state=0)[2]
                encoder.projection.copy_(torch.from_numpy(directions.T))
        dense = encoder._prepare(values)
        variance, mean = torch.var_mean(dense, 0, correction=0)
        if not variance.any():
            raise ValueError("every training row has the same features")
        scale = torch.ones_like(mean) if len(encoder.idf) else torch.where(variance > 0, variance.rsqrt(), 0)
        encoder.mean.copy_(mean)
        encoder.scale.copy_(scale * FEATURE_LENGTH / (variance * scale.square()).sum().sqrt())
        return encoder

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.scale

    def _prepare(self, inputs: Any) -> Tensor:
        width = self._options["in_features"]
        is_dense = not sparse.issparse(inputs)
        inputs = np.asarray(inputs, dtype=np.float32) if is_dense else inputs
        if (is_dense or self._options["dense"]) and inputs.shape[1:] != (width,):
            raise ValueError(
                f"the model takes rows of {width} features, got shape {list(inputs.shape)}; "
                "give it the kind of file that it was trained on"
            )
        if is_dense:
            if not np.isfinite(inputs).all():
                raise ValueError("the features hold NaN or infinity")
            if not len(self.idf):
                return torch.from_numpy(inputs[:, self.columns.cpu().numpy()])
        rows = self._select(inputs)
        return torch.from_numpy(rows @ self.projection.cpu().numpy() if len(self.idf) else rows.toarray())

    def _select(self, values: Any) -> sparse.csr_array:
        """The columns seen in training, weighted if they are to be projected."""
        entries, columns = sparse.coo_array(values, dtype=np.float32), self.columns.cpu().numpy()
        place = np.searchsorted(columns, entries.col).clip(max=len(columns) - 1)
        seen = columns[place] == entries.col
        data, row, place = entries.data[seen], entries.row[seen], place[seen]
        if len(self.idf):
            data = np.sign(data) * np.log1p(np.abs(data)) * self.idf.cpu().numpy()[place]
            data /= np.sqrt(np.bincount(row, data**2).clip(1e-30))[row]
        return sparse.csr_array((data, (row, place)), shape=(entries.shape[0], len(columns)))

    def _describe(self) -> dict[str, Any]:
        return self._options

    @classmethod
    def _rebuild(cls, description: dict[str, Any]) -> Self:
        return cls(**description)

    def _save(self, folder: Path) -> None:
        (folder / "options.json").write_text(json.dumps(self._options))
        save_file(self.state_dict(), folder / "model.safetensors")

    @classmethod
    def _load(cls, folder: Path) -> Self:
        encoder = cls(**json.loads((folder / "options.json").read_bytes()))
        encoder.load_state_dict(load_file(folder / "model.safetensors"))
        return encoder


class MlpEncoder(LinearEncoder):
    """The same scaling, then `depth` hidden layers of `width` units."""

    def __init__(self, *, width: int = 512, depth: int = 2, dropout: float = 0.2, **scaling: Any) -> None:
        super().__init__(**scaling)
        self._options |= {"width": width, "depth": depth, "dropout": dropout}  # type: ignore[dict-item]
        self.layers = nn.Sequential()
        for inputs in [self.out_features] + [width] * (depth - 1):
            self.layers.extend([nn.Linear(inputs, width), nn.GELU(), nn.Dropout(dropout)])
        self.out_features = width

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.normalize(self.layers(super().forward(values)), dim=1) * FEATURE_LENGTH
