"""The progress bar."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(
    total: int, unit: str, progress: bool | None, description: str = "", done: int = 0
) -> "tqdm":
    """Return a bar that counts from ``done`` to ``total`` of ``unit`` and shows the time left.

    ``progress`` says whether it is shown. With None, it is shown only in terminals and notebooks.

    ``unit`` is the noun for what is counted, such as "points".
    """
    from tqdm import tqdm

    if progress is None:
        in_notebook = "ipykernel" in sys.modules
        in_terminal = sys.stderr is not None and sys.stderr.isatty()
        progress = in_notebook or in_terminal
    return tqdm(
        total=total,
        initial=done,
        desc=description,
        unit=f" {unit}",
        unit_scale=total >= 10_000,
        smoothing=0.05,
        disable=not progress,
    )
