"""How format 1 recognised and split rows, for starting from its models and resuming its runs."""

import zlib

import torch
from torch import Tensor

from hierloss._data.splits import Split, row_bytes
from hierloss._settings import DataSettings


def were_trained_on(rows: Split, trained_on: Tensor) -> Tensor:
    """A mask of the rows that a model has seen. It holds their keys or, from format 1, their CRC-32."""
    seen = torch.isin(rows.keys, trained_on)
    if (trained_on >= 0).any():  # no key is
        seen |= torch.isin(
            torch.tensor(list(map(zlib.crc32, row_bytes(rows.inputs))), dtype=torch.long), trained_on
        )
    return seen


def split_by_position(
    given: dict[str, Split], data: DataSettings, seen: Tensor
) -> tuple[dict[str, Split], list[str]]:
    """As `split_rows`, but by a random order of the rows."""
    train, splits, generator = given["train"], dict(given), torch.Generator().manual_seed(data.split_seed)
    order = torch.randperm(len(seen), generator=generator)
    fresh = order[~seen[order]]
    wanted = {s: getattr(data, f"{s}_fraction") * len(seen) for s in ("val", "test") if s not in given}
    supply = min(1, len(fresh) / max(sum(wanted.values()), 1))
    for name, size in wanted.items():
        rows = max(round(size * supply), 2 if name == "val" else 0)
        splits[name], fresh = train.take(fresh[:rows].sort().values), fresh[rows:]
    splits["train"] = train.take(torch.cat([fresh, seen.nonzero()[:, 0]]).sort().values)
    val = splits.pop("val")
    splits["tuning"], splits["held_out"] = map(
        val.take, torch.randperm(len(val.keys), generator=generator).chunk(2)
    )
    return splits, []
