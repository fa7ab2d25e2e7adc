"""Turn a channel's cells into normal scores, and scores back into values that it holds."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from patchimp._inputs.parts import Part

_REACH = 5.5  # the score of the largest of 26 million cells
_STEPS = 2048  # of the table of quantiles, on each side of the median
MOST_CLASSES = 50


class Channel:
    """One variable of the regression: a channel, a column, or one class of a column of text."""

    def __init__(self, part: Part, number: int, sample: Any, label: Any = None) -> None:
        from scipy.special import ndtri

        self.name, self.source, self.label = part.channels[number], part.source, label
        self.grid = part.shape if prod(part.shape) > 1 else ()
        self.number = None if part.is_column else number
        numbers = self._numbers(sample).ravel()
        order = numbers.argsort()[: max(np.count_nonzero(~np.isnan(numbers)), 1)]
        ordered, ranks = numbers[order], (_shares_below() * len(order)).astype(int)
        self.quantiles = sample.ravel()[order[ranks]]  # in its own dtype
        self.knots = np.unique(ordered[ranks])
        below, up_to = (np.searchsorted(ordered, self.knots, side) for side in ("left", "right"))
        self.knot_scores = ndtri((below + up_to) / (2 * len(order)))
        self.is_class = len(self.knots) <= 2

    @classmethod
    def of_column(cls, part: Part, values: Any) -> list["Channel"]:
        """Text, categories and class codes give one for each of their commoner classes."""
        if (part.is_column and values.dtype.kind in "biufmM") or pd.isna(values).all():
            return [cls(part, 0, values)]
        codes, labels = pd.factorize(np.asarray(values.ravel(), object))
        order = np.lexsort((np.array([*map(str, labels)]), -np.bincount(codes[codes >= 0])))
        return [cls(part, 0, values, label) for label in labels[order[:MOST_CLASSES]]]

    def cells(self, values: Mapping[str, Any]) -> Any:
        """A view of it in some rows of the parts."""
        return values[self.source] if self.number is None else values[self.source][:, self.number]

    def scores(self, cells: Any) -> np.ndarray:
        """(row, cell), and NaN where a cell is missing."""
        numbers = self._numbers(cells)
        if not self.varies:
            return numbers * 0
        flat = numbers.ravel()
        order = flat.argsort()  # a sort costs a third of a search for each cell
        flat[order] = np.interp(flat[order], self.knots, self.knot_scores)
        return flat.reshape(numbers.shape)

    @property
    def varies(self) -> bool:
        return len(self.knots) > 1

    def values_at(self, scores: np.ndarray) -> Any:
        """The quantiles at these scores, which are overwritten."""
        scores *= _STEPS / _REACH
        scores += _STEPS + 0.5
        return self.quantiles.take(scores.clip(0, 2 * _STEPS, out=scores).astype(np.intp))

    def _numbers(self, cells: Any) -> np.ndarray:
        if self.label is not None:
            is_class = pd.Series(cells.ravel()) == self.label
            numbers = is_class.to_numpy(float, na_value=0).reshape(cells.shape)
        elif cells.dtype.kind in "biuf" and isinstance(cells, np.ndarray):
            numbers = cells.astype(float)
        else:
            numbers = pd.to_numeric(pd.Series(cells)).to_numpy(float, na_value=0)
        if cells.dtype.kind != "f" or not isinstance(cells, np.ndarray):
            numbers = np.where(pd.isna(cells), np.nan, numbers)  # a copy, as Arrow's are read-only
        numbers[np.isinf(numbers)] = np.nan
        return numbers.reshape(len(cells), -1)


@cache
def _shares_below() -> np.ndarray:
    """Evenly spaced in score, so that the tails keep their detail."""
    from scipy.special import ndtr

    return ndtr(np.linspace(-_REACH, _REACH, 2 * _STEPS + 1))


def patch_means(scores: np.ndarray) -> np.ndarray:
    """Of the known cells along the last axis; NaN where there are none."""
    means = scores.mean(axis=-1)
    if (gaps := np.isnan(means)).any():
        with np.errstate(invalid="ignore"):
            means[gaps] = np.nansum(scores[gaps], axis=-1) / np.isfinite(scores[gaps]).sum(axis=-1)
    return means


def centre_of(grid: tuple[int, ...]) -> int:
    """The position of the point's own cell in a flattened patch."""
    return int(np.ravel_multi_index([size // 2 for size in grid], grid)) if grid else 0


def by_grid(channels: Sequence[Channel]) -> dict[tuple[int, ...], list[int]]:
    """The positions of the channels whose patches have each shape."""
    grids: dict[tuple[int, ...], list[int]] = {}
    for number, channel in enumerate(channels):
        grids.setdefault(channel.grid, []).append(number)
    return grids


class PoolScores:
    """Some rows' scores, as patch means and deviations from those. What is missing counts as 0."""

    def __init__(self, channels: Sequence[Channel], values: Mapping[str, Any]) -> None:
        self.whole = [channel.scores(channel.cells(values)) for channel in channels]
        self.means, self.centres = np.zeros((2, len(channels), len(self.whole[0])))
        self._deviations = []
        for grid, members in by_grid(channels).items():
            cells = np.stack([self.whole[number] for number in members])
            self.means[members] = means = np.nan_to_num(patch_means(cells))
            if grid:
                cells -= means[..., None]
                cells[np.isnan(cells)] = 0
                self.centres[members] = cells[..., centre_of(grid)]
                self._deviations.append((members, cells))

    def weighted(self, weights: np.ndarray) -> list[np.ndarray]:
        """A (row, cell) sum for each row of the weights of the means and of the deviations."""
        of_means, of_deviations = weights
        sums = list((of_means @ self.means)[..., None])
        for members, cells in self._deviations:
            on_grid = np.flatnonzero(of_deviations[:, members].any(axis=1))
            found = np.tensordot(of_deviations[on_grid][:, members], cells, 1)
            for number, own in zip(on_grid, found, strict=True):
                sums[number] = np.add(own, sums[number], out=own)
        return sums
