"""What the figures share: axes, captions, legends, and text that is shown as it was written."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from matplotlib import pyplot
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import ScaledTranslation

from patchimp._core.errors import PatchimpError

Style: TypeAlias = dict[str, Any]  # keyword arguments for matplotlib
LegendEntries: TypeAlias = Mapping[str, Artist | tuple[Artist, ...]]  # each name's mark

NEAR_BLACK, FAINT_GREY, MID_GREY, ALERT, NO_VALUE = (
    "#222222",
    "#E4E4E4",
    "#999999",
    "#B23A00",
    "#A9A9A9",
)
SMALL_FONT, NORMAL_FONT = 8, 9
LITERAL_TEXT: Style = {"parse_math": False, "usetex": False}  # `$` in a name is only text
LABEL_STYLE: Style = {"fontsize": NORMAL_FONT, **LITERAL_TEXT}
CAPTION_STYLE: Style = {
    "fontsize": SMALL_FONT - 0.5,
    "linespacing": 1.35,
    "color": "#444444",
    **LITERAL_TEXT,
}
LINE_HEIGHT = 0.15  # the height of a line of text
LETTER_WIDTH = 0.065  # the width of a letter in a tick's label
PAGE_WIDTH = 7.2  # of the text in a journal
MOST_PANELS = 200
_CAPTION_LETTERS_PER_INCH = 17.5


@dataclass(frozen=True)
class DisplayOptions:
    """What the user asked of any figure, apart from what it shows."""

    labels: Mapping[str, str]
    ax: Axes | None
    """The axes to draw on. Without them a figure is made, and sized to its contents."""
    has_caption: bool

    @classmethod
    def of(
        cls, labels: Mapping[str, str] | None, ax: Axes | None, caption: bool
    ) -> "DisplayOptions":
        """Check and gather the user's texts for features, their axes, and wish for a caption."""
        if labels is not None and not isinstance(labels, Mapping):
            raise PatchimpError(
                "`labels` must map features' names to the text to show, such as "
                f"{{'twi': 'Wetness index'}}, not be a {type(labels).__name__}."
            )
        if ax is not None and not isinstance(ax, Axes):
            raise PatchimpError(f"`ax` must be one matplotlib Axes, not a {type(ax).__name__}.")
        if caption not in (True, False):
            raise PatchimpError(
                f"`caption` must be True or False, not {caption!r:.40}. For words of your own, "
                "pass caption=False and write them with matplotlib."
            )
        texts = {str(name): str(text) for name, text in (labels or {}).items()}
        return cls(texts, ax, bool(caption))

    def name_of(self, feature: str) -> str:
        """Return the text to show for a feature."""
        return self.labels.get(feature, feature)

    def width(self, default: float) -> float:
        """Return the width of the user's axes in inches, or the default for new ones."""
        return default if self.ax is None else self.ax.bbox.width / self.ax.figure.dpi

    def axes(self, figure_width: float, figure_height: float) -> Axes:
        """Return the user's axes, or those of a new figure of this size."""
        return styled(self.ax or new_figure(figure_width, figure_height).add_subplot())

    def caption_lines(self, sentences: Iterable[str], width: float) -> list[str]:
        """Break a caption into lines of this width. There are none if no caption is wanted."""
        return broken_into_lines(" ".join(sentences), width) if self.has_caption else []


def new_figure(width: float, height: float) -> Figure:
    """Make a figure whose panels make room for their labels."""
    layout = ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.08)
    return pyplot.figure(figsize=(width, height), layout=layout)


def styled(ax: Axes) -> Axes:
    """Give axes small ticks' labels, and put their grid under the marks."""
    ax.tick_params(labelsize=SMALL_FONT)
    ax.set_axisbelow(True)
    return ax


def column_count(panel_count: int, ideal: int) -> int:
    """Return a number of columns, near the ideal, that leaves no panel alone in the last row.

    >>> [column_count(count, 4) for count in (3, 5, 6, 7, 9, 13)]
    [3, 5, 3, 4, 3, 5]
    """
    if panel_count <= ideal:
        return panel_count

    def flaws(columns: int) -> tuple[bool, float]:
        """Rate a number of columns, lowest best: by a lone last panel, then by blanks and shape."""
        blanks = -panel_count % columns
        has_orphan = panel_count % columns == 1
        return has_orphan, blanks / columns + 0.4 * abs(columns - ideal) + 0.1 * (columns > ideal)

    return min(range(max(2, ideal - 1), ideal + 3), key=flaws)


def check_panel_count(panel_count: int) -> None:
    """Refuse a figure with more panels than can be drawn."""
    if panel_count > MOST_PANELS:
        raise PatchimpError(
            f"A figure holds at most {MOST_PANELS} panels, not {panel_count:,}. Lower `top`."
        )


# Text.


def wrapped(name: str, letters: int = 44) -> str:
    """Put a name on at most three lines of so many ``letters``.

    A longer one keeps its end, where names often differ. A name that is broken into lines already
    keeps its breaks, and each part is wrapped on its own.
    """
    if "\n" in name:
        return "\n".join(wrapped(part, letters) for part in name.split("\n"))
    lines = [""]
    for word in re.findall(f"[^ _]{{1,{letters - 1}}}[ _]?|.", name):
        if len(lines[-1]) + len(word.rstrip()) > letters:
            lines.append("")
        lines[-1] += word
    lines = [line.rstrip() for line in lines]
    if len(lines) > 3:
        lines = [*lines[:2], "…" + name[1 - letters :]]
    return "\n".join(lines)


def shortened(name: str, letters: int = 36) -> str:
    """Keep a name on one line. A longer one keeps both of its ends, in whole words if it can.

    >>> shortened("Second principal component of the vegetation index", letters=40)
    'Second principal … vegetation index'
    """
    if len(name) <= letters:
        return name
    start, end = name[: letters // 2], name[1 - letters // 2 :]
    start = re.sub(r"(?<= )[a-z]{1,9}$", "", start)
    end = re.sub(r"^[a-z]{1,9}(?= )", "", end)
    return f"{start}…{end}"


def capitalised(text: str) -> str:
    """Begin with a capital, and leave the other letters as they are."""
    return text[:1].upper() + text[1:]


def broken_into_lines(text: str, width: float) -> list[str]:
    """Break a caption's text into lines of ``width`` inches."""
    return textwrap.wrap(text, max(30, int(width * _CAPTION_LETTERS_PER_INCH)))


def most_lines(texts: Iterable[str]) -> int:
    """Count the lines of the tallest of some texts."""
    return max((len(text.splitlines()) for text in texts), default=0)


def widest_line(texts: Iterable[str]) -> float:
    """Estimate the inches that the longest line of some texts takes, in the small font."""
    return LETTER_WIDTH * max(
        (len(line) for text in texts for line in text.splitlines()), default=0
    )


# Captions and legends.


def add_caption(ax: Axes, lines: Sequence[str], has_x_label: bool = True) -> None:
    """Write under the axes. The caption belongs to them, so it suits a panel too."""
    if lines:
        ax.annotate(
            "\n".join(lines),
            xy=(0, 0),
            xytext=(0, -8),
            xycoords=("axes fraction", ax.xaxis.label if has_x_label else "axes fraction"),
            textcoords="offset points",
            va="top",
            **CAPTION_STYLE,
        )


def add_figure_caption(figure: Figure, lines: Sequence[str]) -> None:
    """Write under all the panels of a figure."""
    if lines:
        figure.supxlabel("\n".join(lines), multialignment="left", **CAPTION_STYLE)


def add_legend(owner: Axes | Figure, entries: LegendEntries, **options: Any) -> None:
    """Add a legend of marks by name, with the names shown as they were written."""
    style: Style = {"frameon": False, "fontsize": SMALL_FONT, "borderaxespad": 0.1} | options
    # matplotlib gives a meaning to a leading underscore, so the names come afterwards.
    marks: list[Any] = list(entries.values())  # Its types do not allow for a tuple of marks.
    legend = owner.legend(marks, ["-"] * len(entries), **style)
    for text, name in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, **LITERAL_TEXT)


def add_side_legend(ax: Axes, entries: LegendEntries, title: str | None = None) -> None:
    """Put a legend to the right of a map."""
    add_legend(
        ax,
        entries,
        title=title,
        title_fontsize=NORMAL_FONT,
        loc="upper left",
        bbox_to_anchor=(1.02, 1),
        alignment="left",
        handlelength=0.9,
        handletextpad=0.5,
        labelspacing=0.35,
        borderpad=0.1,
    )


def legend_shape(names: Iterable[str], width: float) -> tuple[int, int]:
    """Return the rows and columns of a legend that is to fit ``width`` inches."""
    letters_of_entries = [len(name) + 8 for name in names]  # with the room for its mark
    if sum(letters_of_entries) <= width * _CAPTION_LETTERS_PER_INCH:
        return min(len(letters_of_entries), 1), max(len(letters_of_entries), 1)
    columns_that_fit = int(width * _CAPTION_LETTERS_PER_INCH / max(letters_of_entries, default=1))
    columns = max(1, min(len(letters_of_entries), columns_that_fit))
    return math.ceil(len(letters_of_entries) / columns), columns


def add_heading(
    ax: Axes, entries: LegendEntries, alert: str, width: float, lift: float = 0
) -> None:
    """Put a legend ``lift`` inches above the axes, and a warning in red above that.

    ``entries`` are marks by name, ``alert`` is the warning's text or "", and ``width`` is that of
    the axes in inches.
    """
    rows, columns = legend_shape(entries, width)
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
        pad = 7 + 72 * lift + 13 * rows  # in points
        ax.set_title(
            alert, color=ALERT, size=NORMAL_FONT, weight="bold", x=0, y=1, ha="left", pad=pad
        )
