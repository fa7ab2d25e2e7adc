"""Read what the regressions need of the store's points, a few rows at a time."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.arrays import digest, even_slices
from patchimp._inputs.parts import Part, read_parts
from patchimp._methods.conditional.normal_scores import (
    MOST_CLASSES,
    Channel,
    by_grid,
    centre_of,
    patch_means,
)

_MOST_MEANS = 1 << 24  # points times channels
_FEWEST_FOR_A_CHANNEL = 20  # points in a sample, which then shrinks importances by 5% at most
_MOST_CELLS = 1 << 22  # for quantiles and deviations, though each point gives at least one
_READ_BYTES = 64 << 20


class StoreScores:
    """The scores of all the store's points or, of very many, a sample with the scored ones first.

    ``means`` and ``centres`` (the point's own cell, less the mean) are (channel, row), and
    ``deviations`` has each grid's channels with their (channel, cell). All are NaN where missing.
    """

    def __init__(self, store: xr.Dataset, parts: Sequence[Part], scored: np.ndarray) -> None:
        self.store, self.parts = store, parts
        width = sum(len(part.channels) if part.is_numeric else MOST_CLASSES for part in parts)
        # Chance is tied to the labels, so that the store's order does not matter.
        lots = pd.util.hash_array(store.variables["point"].values.astype(np.int64))
        is_other = ~np.isin(np.arange(len(lots)), scored)
        most = max(_MOST_MEANS // width, _FEWEST_FOR_A_CHANNEL * width)
        self.rows = np.sort(np.lexsort([lots, is_other])[:most])
        self.lots = lots[self.rows]
        self._cells_of_each = max(_MOST_CELLS // (len(self.rows) * width), 1)

        self.channels: list[Channel] = []
        self._digests: list[Any] = []
        found = [own for part in parts for own in self._scores(part)]
        self.means = np.stack([means for means, _, _ in found])
        self.centres = np.stack([centres for _, centres, _ in found])
        self.deviations = [
            (members, np.stack([found[number][2].ravel() for number in members]))
            for grid, members in by_grid(self.channels).items()
            if grid
        ]
        self.digest = digest(own.encode() for own in self._digests)

    def _scores(self, part: Part) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Add a part's channels, and give each one's means, centres and sampled deviations."""
        size, centre = prod(part.shape), centre_of(part.shape)
        if part.is_column:
            (values,) = read_parts(self.store, [part], self.rows)
            channels = Channel.of_column(part, values)
            samples = [values] * len(channels)
        else:
            sample = np.concatenate([self._sampled(*block) for block in self._blocks(part)])
            samples = list(sample.swapaxes(0, 1))
            channels = [Channel(part, number, own) for number, own in enumerate(samples)]
            if part.holds_codes:
                channels = Channel.of_column(part, samples[0])
                samples *= len(channels)
        self.channels += channels

        def summed_up(scores: np.ndarray) -> np.ndarray:
            return np.stack([patch_means(scores), scores[:, centre]])

        if size > self._cells_of_each:
            by_block = [
                [summed_up(own.scores(cells[:, part.channels.index(own.name)])) for own in channels]
                for _, cells in self._blocks(part)
            ]
        for number, (channel, sample) in enumerate(zip(channels, samples, strict=True)):
            scores = channel.scores(sample)
            self._digests.append(digest([channel.knots, scores.astype(np.float16)]))
            if size > self._cells_of_each:
                means, centres = np.hstack([own[number] for own in by_block])
            else:
                means, centres = summed_up(scores)
            yield means, centres - means, scores - means[:, None]

    def _blocks(self, part: Part) -> Iterator[tuple[slice, np.ndarray]]:
        """Stretches of the rows, each with its (row, channel, cell)."""
        row_bytes = 4 * len(part.channels) * prod(part.shape)
        for rows in even_slices(len(self.rows), _READ_BYTES // row_bytes):
            (cells,) = read_parts(self.store, [part], self.rows[rows])
            yield rows, cells.reshape(*cells.shape[:2], -1)

    def _sampled(self, rows: slice, cells: np.ndarray) -> np.ndarray:
        """Cells spread over each patch, from a start of its own."""
        size, count = cells.shape[2], self._cells_of_each
        if size <= count:
            return cells
        starts = (self.lots[rows] % np.uint64(size)).astype(np.intp)
        chosen = (starts[:, None] + np.arange(count) * size // count) % size
        return np.take_along_axis(cells, chosen[:, None], axis=2)
