"""From the shares of pairs to the values of points, by least squares on the graph of the pairs.

A pair's share is near the row's value minus its donor's. Arrays of shares are (draw, row, ...), and
arrays of values are (row, ...).
"""

from typing import NamedTuple

import numpy as np

_TOLERANCE = 1e-11  # of the residual's norm, against the first
_LEAST_SUPPORT = 0.5  # of a row that has only its two pairs in the first cycle


class Estimates(NamedTuple):
    """The Shapley values of some rows, and what the draws say of their error."""

    values: np.ndarray  # (row, ...)
    standard_errors: np.ndarray  # (row, ...)
    # (draw, row, ...) pseudo-values of a jackknife over the draws. Their mean is the value's size,
    # less most of what noise adds to that.
    absolute_values: np.ndarray


class DonorGraph:
    """Who donates to whom, and which of those pairs a model has predicted.

    A row's *taker* is the row that it donates to. Its *degree* is the number of its pairs.
    """

    def __init__(self, donors: np.ndarray, is_measured: np.ndarray | None = None) -> None:
        """Build the Laplacian of the graph that joins each row to its donors.

        ``donors`` are (draw, row) positions among the rows, and each draw is one whole cycle. A
        row's taker is the row that it donates to. ``is_measured`` marks the (draw, row) pairs that
        have shares, if not all do. It must hold the whole first cycle, and the shares of the other
        pairs must be 0.
        """
        from scipy.sparse import csr_array

        self.donors = donors
        self.draws, self.row_count = donors.shape
        rows = np.arange(self.row_count)
        self.takers = np.empty_like(donors)
        np.put_along_axis(self.takers, donors, rows, axis=1)

        if is_measured is None:
            is_measured = np.ones(donors.shape, bool)
        self._is_complete = bool(is_measured.all())
        is_measured_with_taker = np.take_along_axis(is_measured, self.takers, axis=1)
        is_joined = np.vstack([is_measured, is_measured_with_taker])  # (partner, row)
        self._degrees = is_joined.sum(axis=0)

        columns = np.vstack([rows, self.donors, self.takers]).T
        entries = np.vstack([self._degrees, -1.0 * is_joined]).T
        row_starts = np.arange(self.row_count + 1) * columns.shape[1]
        shape = self.row_count, self.row_count
        self._laplacian = csr_array((entries.ravel(), columns.ravel(), row_starts), shape)
        self._laplacian.eliminate_zeros()

    def solve(self, shares: np.ndarray) -> np.ndarray:
        """Return the values, with mean zero, whose differences come nearest to the shares.

        ``shares`` are (draw, row, ...), and the values (row, ...). A row's taker is the row that it
        donates to.
        """
        net_shares = np.zeros(shares.shape[1:])
        for shares_of_draw, takers in zip(shares, self.takers, strict=True):
            net_shares += shares_of_draw
            net_shares -= shares_of_draw[takers]
        by_column = net_shares.reshape(self.row_count, -1)
        return self._conjugate_gradients(by_column).reshape(net_shares.shape)

    def _conjugate_gradients(self, residual: np.ndarray) -> np.ndarray:
        """Solve the Laplacian's equations for (row, column) right-hand sides, which are used up.

        SciPy's solver takes one column at a time, while here all share each product.
        """
        residual -= residual.mean(axis=0)
        values, direction = np.zeros_like(residual), residual.copy()
        squared_norm = _column_products(residual, residual)
        goal = squared_norm * _TOLERANCE**2
        while (squared_norm > goal).any():
            is_unfinished = squared_norm > goal
            laplacian_of_direction = self._laplacian @ direction
            curvature = _column_products(direction, laplacian_of_direction)
            step_length = np.divide(
                squared_norm, curvature, np.zeros_like(squared_norm), where=is_unfinished
            )
            values += step_length * direction
            residual -= np.multiply(laplacian_of_direction, step_length, out=laplacian_of_direction)
            last_squared_norm, squared_norm = squared_norm, _column_products(residual, residual)
            direction *= np.divide(
                squared_norm, last_squared_norm, np.zeros_like(squared_norm), where=is_unfinished
            )
            direction += residual
        return values

    def estimates(
        self,
        shares: np.ndarray,
        solved: np.ndarray,
        rows: slice | np.ndarray,
        known: np.ndarray | None = None,
    ) -> Estimates:
        """Return Shapley values and their errors, at ``rows`` that have all their pairs measured.

        ``solved`` holds the (row, ...) values that `solve` gave for the (draw, row, ...)
        ``shares``. ``known`` is any part of all the rows' values that needed no shares, and so has
        no error. ``with_donors`` and ``with_takers`` are the residuals of a row's pairs with its
        donor and with its taker, the row that it donates to. ``absolute_values`` are the
        (draw, row, ...) pseudo-values of a jackknife over the draws.
        """
        values = solved[rows]
        if known is not None and not shares.any():  # as for exact trees, which leave no error
            values = values + known[rows]
            in_every_draw = np.broadcast_to(np.abs(values), (self.draws, *values.shape))
            return Estimates(values, np.zeros_like(values), in_every_draw)

        with_donors = shares[:, rows] - values + solved[self.donors[:, rows]]
        if self._is_complete:
            with_takers = np.empty_like(with_donors)
            for draw, takers in enumerate(self.takers):
                with_takers[draw] = with_donors[draw, takers]
        else:
            takers = self.takers[:, rows]
            with_takers = shares[np.arange(self.draws)[:, None], takers] - solved[takers] + values
            values = values + self._even_out(with_donors, with_takers, rows)
        if known is not None:
            values = values + known[rows]

        degree = 2 * self.draws
        # Leaving a draw out moves a value by this much of its two residuals, as the graph is
        # nearly a tree around each point. So no draw needs a solve of its own.
        leverage = (degree - 1) / (degree - 2) ** 2
        squared_residuals = np.zeros_like(values)
        absolute_values = np.empty(with_donors.shape, shares.dtype)
        absolute_times_draws = self.draws * np.abs(values)
        for draw, (with_donor, with_taker) in enumerate(zip(with_donors, with_takers, strict=True)):
            squared_residuals += with_donor**2 + with_taker**2
            without_draw = values - leverage * (with_donor - with_taker)
            absolute_values[draw] = absolute_times_draws - (self.draws - 1) * np.abs(without_draw)
        return Estimates(values, np.sqrt(squared_residuals) / (degree - 2), absolute_values)

    def _even_out(
        self, with_donors: np.ndarray, with_takers: np.ndarray, rows: slice | np.ndarray
    ) -> np.ndarray:
        """Make all of a row's partners count alike, and return how far that moves its value.

        Its partners are its donors and its takers, the rows that it donates to. One with few pairs
        yields more to each, so least squares gives it less say. Those are the points of other
        folds, and their say must be equal for the mean to have no bias. ``with_donors`` and
        ``with_takers`` are (draw, row, ...) residuals. They are changed in place, to those of a
        graph with every pair.
        """
        other_pair_counts = np.maximum(self._degrees - 2, _LEAST_SUPPORT)  # (row,)
        # How much larger a pair's residual would be, had the partner's value not yielded to it.
        inflation = (1 + 1 / other_pair_counts).reshape(-1, *[1] * (with_donors.ndim - 2))
        with_donors *= inflation[self.donors[:, rows]]
        with_takers *= inflation[self.takers[:, rows]]
        move = (with_donors - with_takers).mean(axis=0) / 2
        with_donors -= move
        with_takers += move
        with_donors /= inflation[rows]
        with_takers /= inflation[rows]
        return move


def _column_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the dot product of each column of two (row, column) arrays."""
    return np.einsum("rc,rc->c", first, second)
