"""Write a table or a figure to a file."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._folders.location import Location, explained_writes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_FIGURE_FORMATS = ("png", "pdf", "svg")


def write_csv(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table as UTF-8. An apostrophe goes before text that a spreadsheet would run."""
    table = table.reset_index() if any(table.index.names) else table
    text = table.astype(object).map(_as_text).rename(columns=_as_text)
    _write(text.to_csv(index=False, lineterminator="\r\n").encode(), path)


def save_figure(ax: "Axes | Figure", path: str | os.PathLike[str]) -> None:
    """Save the figure of some axes, or a figure, for print: as PNG at 300 dpi, PDF or SVG."""
    from matplotlib import rc_context

    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in _FIGURE_FORMATS:
        raise PatchimpError(f"Cannot write a figure to {path}. End its name in .png, .pdf or .svg.")
    content = io.BytesIO()
    # Journals ask for TrueType fonts, and text that stays text can be edited.
    with rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        ax.figure.figure.savefig(content, format=suffix, dpi=300, bbox_inches="tight")
    _write(content.getvalue(), path)


def _as_text(cell: object) -> object:
    """Put an apostrophe before a text that a spreadsheet would take for a formula."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell


def _write(content: bytes, path: str | os.PathLike[str]) -> None:
    """Write a local or remote file, making a local one's folder if need be."""
    location = Location(path)
    with explained_writes(location, "Nothing was changed."):
        if location.is_local:
            Path(location.path).parent.mkdir(parents=True, exist_ok=True)
        location.write(content)
