"""Classes have no residual, so they come whole from a point where the same ones were as likely."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from patchimp._inputs.parts import read_parts, stored_values
from patchimp._methods.conditional.normal_scores import PoolScores
from patchimp._methods.conditional.store_scores import StoreScores

_NEIGHBOURS = 3  # more would be less alike, and credit a proxy more often
_MOST_CANDIDATES = 20_000
_CANDIDATE_BYTES = 64 << 20  # of all features' classes, which every worker holds
_TIE_BREAK = 1e-4


class Candidates:
    """The points that can give their classes."""

    def __init__(self, stored: StoreScores, scored: np.ndarray, locations: np.ndarray) -> None:
        channels = {(own.source, own.number): own for own in stored.channels if own.is_class}
        row_bytes = sum(4 * prod(own.grid) for own in channels.values())
        order = np.argsort(stored.lots)
        for part in stored.parts:
            if not part.is_numeric and (part.source, None) in channels:
                # A model may refuse a label that it has never met.
                labels = pd.Series(stored_values(stored.store, part.source))
                order = order[labels.isin(labels[scored]).to_numpy()[stored.rows[order]]]
        self.chosen = np.sort(order[: min(_MOST_CANDIDATES, _CANDIDATE_BYTES // row_bytes)])
        rows = stored.rows[self.chosen]
        self.locations, self.all_locations = locations[rows], locations

        self.cells: dict[tuple[str, int | None], Any] = {}
        for part in stored.parts:
            numbers = [None] if part.is_column else range(len(part.channels))
            keys = [(part.source, number) for number in numbers]
            if (wanted := np.array([key in channels for key in keys])).any():
                (cells,) = read_parts(stored.store, [part.only(wanted)], rows)
                own = [cells] if part.is_column else cells.swapaxes(0, 1)
                self.cells.update(zip([key for key in keys if key in channels], own, strict=True))


class ClassDonors:
    """For one feature's class channels, given the weights that turn scores into residuals."""

    def __init__(
        self,
        stored: StoreScores,
        candidates: Candidates,
        numbers: Sequence[int],
        weights: np.ndarray,
    ) -> None:
        from scipy.spatial import KDTree

        self.candidates, self.weights = candidates, -weights
        self.weights[:, :, numbers] = 0
        own = [stored.channels[number] for number in numbers]
        self.channels = {(channel.source, channel.number): channel for channel in own}
        chosen = candidates.chosen
        means, centres = (np.nan_to_num(own[:, chosen]) for own in (stored.means, stored.centres))
        expected = self._expected(means, centres)
        # Of many classes, most directions vary only by chance, and would crowd out the real ones.
        variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(expected.T, bias=True)))
        self.axes = directions * np.sqrt(variances.clip(0) / max(variances.max(), _TIE_BREAK))
        self.tree = KDTree(self._places(expected, stored.lots[chosen] / 2.0**64))
        crowd = np.unique(candidates.locations, return_counts=True)[1].max()
        self.looked_at = min(_NEIGHBOURS + int(crowd), len(chosen))

    def _expected(self, means: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """The classes of the patch and of its centre, as a model may read either."""
        shares = self.weights[0] @ means
        at_centre = [shares + self.weights[1] @ centres] if self.weights[1].any() else []
        return np.vstack([shares, *at_centre]).T

    def _places(self, expected: np.ndarray, lots: np.ndarray) -> np.ndarray:
        return np.column_stack([expected @ self.axes, _TIE_BREAK * lots])

    def donors(self, scores: PoolScores, rows: np.ndarray, lots: np.ndarray) -> np.ndarray:
        """The nearest candidates at other locations as (row, neighbour), or -1 for lack of any."""
        size = len(rows)
        expected = self._expected(scores.means[:, :size], scores.centres[:, :size])
        nearest = self.tree.query(self._places(expected, lots), range(1, self.looked_at + 1))[1]
        own = self.candidates.all_locations[rows]
        is_here = self.candidates.locations[nearest] == own[:, None]
        order = np.argsort(is_here, axis=1, kind="stable")[:, :_NEIGHBOURS]
        return np.take_along_axis(np.where(is_here, -1, nearest), order, axis=1)

    def give(self, new: Mapping[str, Any], donors: np.ndarray) -> None:
        """Write these candidates' classes into some rows, wherever both are known."""
        for key, channel in self.channels.items():
            cells, given = channel.cells(new), self.candidates.cells[key][donors]
            taken = ~(pd.isna(cells) | pd.isna(given))
            taken[donors < 0] = False
            cells[taken] = given[taken]
