"""The progress bar."""

import sys
from typing import Any


def progress_bar(
    total: int, unit: str, progress: bool | None, description: str = "", done: int = 0
) -> Any:
    """A tqdm bar with the time left. By default it shows only in terminals and notebooks."""
    from tqdm import tqdm

    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=total,
        initial=done,
        desc=description,
        unit=f" {unit}",
        unit_scale=total >= 10_000,
        smoothing=0.05,
        disable=not progress,
    )
