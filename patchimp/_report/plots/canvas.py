"""What the figures share: axes, captions, legends, and text that is shown as it was written."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import ScaledTranslation

from patchimp._core.errors import PatchimpError

INK, FAINT, ALERT, NO_VALUE = "#222222", "#E4E4E4", "#B23A00", "#A9A9A9"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # `$` in a name is only text
SMALL, NORMAL = 8, 9
LABEL = {"fontsize": NORMAL, **PLAIN}
LINE = 0.15  # the height of a line of text, in inches
LETTER = 0.065  # the width of one in a tick's label
_LETTERS_PER_INCH = 17.5
_CAPTION = {"fontsize": SMALL - 0.5, "linespacing": 1.35, "color": "#444444", **PLAIN}


def checked_labels(labels: Any) -> dict[str, str]:
    if labels is not None and not isinstance(labels, Mapping):
        raise PatchimpError(
            "`labels` must map features' names to the text to show, such as "
            f"{{'twi': 'Wetness index'}}, not be a {type(labels).__name__}."
        )
    return {str(name): str(text) for name, text in (labels or {}).items()}


def new_figure(width: float, height: float) -> Figure:
    """Of this many inches."""
    layout = ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.08)
    return pyplot.figure(figsize=(width, height), layout=layout)


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    """The caller's axes, or those of a new figure of this many inches."""
    return styled(new_figure(width, height).add_subplot() if ax is None else ax)


def styled(ax: Axes) -> Axes:
    ax.tick_params(labelsize=SMALL)
    ax.set_axisbelow(True)
    return ax


def wrapped(name: str, width: int = 44) -> str:
    """A name on at most three lines. A longer one keeps its end, where names often differ."""
    lines = [""]
    for word in re.findall(f"[^ _]{{1,{width - 1}}}[ _]?|.", name):
        if len(lines[-1]) + len(word.rstrip()) > width:
            lines.append("")
        lines[-1] += word
    lines = [line.rstrip() for line in lines]
    return "\n".join(lines if len(lines) <= 3 else [*lines[:2], "…" + name[1 - width :]])


def shortened(name: str, width: int = 36) -> str:
    """A name on one line. A longer one keeps both of its ends."""
    return name if len(name) <= width else f"{name[: width // 2]}…{name[1 - width // 2 :]}"


def paragraphs(texts: Iterable[str], inches: float) -> list[str]:
    """The lines of a caption of this width."""
    width = max(30, int(inches * _LETTERS_PER_INCH))
    return [line for text in texts for line in textwrap.wrap(text, width)]


def width_of(ax: Axes | None, default: float) -> float:
    """The inches across the caller's axes, which are checked here, or across new ones."""
    if ax is not None and not isinstance(ax, Axes):
        raise PatchimpError(f"`ax` must be one matplotlib Axes, not a {type(ax).__name__}.")
    return default if ax is None else ax.bbox.width / ax.figure.dpi


def add_caption(ax: Axes, lines: list[str], under: Any = None) -> None:
    """Write under the x label. The caption belongs to the axes, so it suits a panel too."""
    ax.annotate(
        "\n".join(lines),
        (0, 0),
        (0, -8),
        xycoords=("axes fraction", under or ax.xaxis.label),
        textcoords="offset points",
        va="top",
        **_CAPTION,
    )


def add_figure_caption(figure: Figure, lines: list[str]) -> None:
    """Write under all the panels of a figure."""
    figure.supxlabel("\n".join(lines), multialignment="left", **_CAPTION)


def add_dominant_legend(ax: Axes, entries: Mapping[str, Any], widen: bool) -> None:
    """To the right of a map. A new figure, which has a colour bar's room there, can widen."""
    title, figure = "Largest attribution", ax.figure.figure
    if widen:
        inches = max(map(len, [title, *entries])) / _LETTERS_PER_INCH
        figure.set_figwidth(figure.get_figwidth() + inches - 0.6)
    place = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "alignment": "left"}
    add_legend(ax, entries, title=title, title_fontsize=NORMAL, handlelength=1, **place)


def add_legend(owner: Any, entries: Mapping[str, Any], **options: Any) -> None:
    """Of axes or of a figure, from each name's mark."""
    # matplotlib gives a meaning to a leading underscore, so the names come afterwards.
    look: dict[str, Any] = {"frameon": False, "fontsize": SMALL, "borderaxespad": 0.1} | options
    legend = owner.legend(entries.values(), ["-"] * len(entries), **look)
    for text, name in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, **PLAIN)


def legend_shape(names: Iterable[str], inches: float) -> tuple[int, int]:
    """The rows and columns of a legend that is to fit this width."""
    lengths = [len(name) + 8 for name in names]
    columns = max(1, min(len(lengths), int(inches * _LETTERS_PER_INCH / max(lengths, default=1))))
    return -(-len(lengths) // columns), columns


def add_heading(
    ax: Axes, entries: Mapping[str, Any], alert: str, inches: float, lift: float = 0
) -> None:
    """Put the legend above the axes, where it hides nothing, and an alert above that."""
    rows, columns = legend_shape(entries, inches)
    if entries:
        add_legend(
            ax,
            entries,
            loc="lower left",
            bbox_to_anchor=(0, 1),
            bbox_transform=ax.transAxes + ScaledTranslation(0, lift, ax.figure.dpi_scale_trans),
            ncols=columns,
            handlelength=1.6,
            columnspacing=1.4,
        )
    if alert:
        pad = 7 + 72 * lift + 13 * rows
        ax.set_title(alert, color=ALERT, size=NORMAL, weight="bold", x=0, y=1, ha="left", pad=pad)
