"""How format 1 split rows. Its checkpoints must go on with that split, or be tested on rows that they saw."""

import torch
from torch import Tensor

from hierloss._data.splits import Split
from hierloss._settings import DataSettings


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
