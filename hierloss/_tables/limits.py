"""The limits on what a small file may unpack to. Environment variables raise them."""

import os
from pathlib import Path

MAX_CELL = 1_000_000  # characters


def check_size(file: Path, size: int) -> None:
    """Refuse a file that unpacks to `size` bytes, if that is past the limit."""
    if size > 1e9 * (limit := _limit("HIERLOSS_MAX_UNPACKED_GB", 1)):
        raise ValueError(
            f"{file} unpacks to more than the limit of {limit:g} GB; if it is meant to, raise the limit "
            "with the environment variable HIERLOSS_MAX_UNPACKED_GB"
        )


def check_cells(file: Path, cells: int, *, last: str = "") -> None:
    """Refuse a file of too many cells. `last` names the far corner of the sheet that passed the limit."""
    if cells > (limit := _limit("HIERLOSS_MAX_CELLS", 20e6)):
        stray = f"remove any stray cell (a sheet reaches to {last}), or " if last else ""
        raise ValueError(
            f"{file} spans more than the limit of {limit:,.0f} cells; {stray}raise the limit with the "
            "environment variable HIERLOSS_MAX_CELLS"
        )


def long_cell(file: Path | str, line: int) -> ValueError:
    return ValueError(
        f"{file}, line {line}: a cell is longer than the limit of {MAX_CELL:,} characters; "
        "shorten it, or look for a quote that is never closed"
    )


def _limit(variable: str, default: float) -> float:
    try:
        return float(os.environ.get(variable) or default)
    except ValueError:
        raise ValueError(f"{variable} is {os.environ[variable]!r}; set it to a number") from None
