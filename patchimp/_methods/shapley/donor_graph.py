"""From the shares of pairs to the values of points, by least squares on the rings' graph."""

import numpy as np

from patchimp._methods.donors import Donors, check_pairs

_TOLERANCE = 1e-11  # of the residual's norm, against the first


def fresh_cycles(rows: np.ndarray, labels: np.ndarray, draws: int, seed: int) -> Donors:
    """A new random ring for each draw, as steps along one ring would join the points badly.

    Rows at one location may meet, because they belong to the mean prediction like any other.
    """
    check_pairs(draws, len(rows))
    rows = rows[np.argsort(labels[rows], kind="stable")]  # so the store's order does not matter
    rings = [np.random.default_rng([seed, 2, n]).permutation(len(rows)) for n in range(draws)]
    donors = np.empty((draws, len(rows)), np.intp)
    for own, ring in zip(donors, rings, strict=True):
        own[ring] = rows[np.roll(ring, -1)]
    return Donors(rows[rings[0]], donors[:, rings[0]])


class DonorGraph:
    """Who donates to whom. Shares are (draw, row, ...) and values (row, ...)."""

    def __init__(self, donors: np.ndarray) -> None:
        """``donors`` are (draw, row) positions among the rows, each draw one whole ring."""
        from scipy.sparse import csr_array

        self.donors, self.takers = donors, np.empty_like(donors)
        self.draws, size = donors.shape
        np.put_along_axis(self.takers, donors, np.arange(size), axis=1)
        self.degree = 2 * self.draws
        joined = np.vstack([np.arange(size), self.donors, self.takers]).T
        weights = np.tile([self.degree] + [-1.0] * self.degree, size)
        starts = np.arange(size + 1) * (self.degree + 1)
        self.laplacian = csr_array((weights, joined.ravel(), starts), (size, size))

    @classmethod
    def of(cls, donors: Donors) -> "DonorGraph":
        """For the rows in the store's order."""
        order = np.argsort(donors.rows)
        place = np.empty(donors.rows.max() + 1, np.intp)
        place[donors.rows[order]] = np.arange(len(order))
        return cls(place[donors.donors[:, order]])

    def solve(self, shares: np.ndarray) -> np.ndarray:
        """The values, with mean zero, whose differences come nearest to the pairs' shares."""
        net = np.zeros(shares.shape[1:])
        for own, takers in zip(shares, self.takers, strict=True):
            net += own
            net -= own[takers]
        return self._conjugate_gradients(net.reshape(len(net), -1)).reshape(net.shape)

    def _conjugate_gradients(self, residual: np.ndarray) -> np.ndarray:
        """SciPy's takes one column at a time, and these share each product."""
        residual -= residual.mean(axis=0)
        values, direction = np.zeros_like(residual), residual.copy()
        norm = _dots(residual, residual)
        goal = norm * _TOLERANCE**2
        while (unfinished := norm > goal).any():
            pushed = self.laplacian @ direction
            step = np.divide(norm, _dots(direction, pushed), np.zeros_like(norm), where=unfinished)
            values += step * direction
            residual -= np.multiply(pushed, step, out=pushed)
            before, norm = norm, _dots(residual, residual)
            direction *= np.divide(norm, before, np.zeros_like(norm), where=unfinished)
            direction += residual
        return values

    def errors(self, shares: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value's standard error, and a jackknife's (draw, ...) pseudo-values of its size."""
        squares, absolute = np.zeros_like(values), np.empty(shares.shape, shares.dtype)
        whole = self.draws * np.abs(values)
        # Leaving a draw out moves a value by this much of its two residuals, as the graph is
        # nearly a tree around each point. So no draw needs a solve of its own.
        leverage = (self.degree - 1) / (self.degree - 2) ** 2
        for draw, own in enumerate(shares):
            taken = own - values + values[self.donors[draw]]
            given = taken[self.takers[draw]]
            squares += taken**2 + given**2
            without = values - leverage * (taken - given)
            absolute[draw] = whole - (self.draws - 1) * np.abs(without)
        return np.sqrt(squares) / (self.degree - 2), absolute


def _dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("rc,rc->c", first, second)
