"""Place rows in the space of weighted traits, and measure the distances between them there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import BATCH_BYTES
from patchimp._inputs.parts import differ_beyond_rounding

_MOST_POINTS_AVERAGED = 2500  # whose distances to all the others give the mean distance


class Fold(NamedTuple):
    """One division of the training points, as their positions among them."""

    held_out: np.ndarray
    trained_on: np.ndarray


@dataclass(frozen=True, eq=False)
class Space:
    """The way from a row's traits to its position. It has an axis for each trait that counts.

    A gap stands at the trait's mean, and one standard deviation out along a further axis. Its
    squared distance from any value is then what that of a random training point is on average.
    """

    kept_traits: np.ndarray  # the numbers of the traits that count
    means: np.ndarray  # of those traits
    factors: np.ndarray  # that scale and weight them
    traits_with_gaps: np.ndarray  # the positions among those of the ones that training can lack
    gap_offsets: np.ndarray  # how far a gap in each of them lies along its further axis

    @classmethod
    def of(cls, training: np.ndarray, in_layer: np.ndarray, weights: np.ndarray) -> "Space":
        """Find how to scale traits so that each layer's total variance is its squared weight.

        ``training`` is (point, trait) and ``weights`` is (layer,). ``in_layer`` is (trait, layer),
        with 1 where a trait is the layer's. Traits of no weight are dropped. One that training
        points can lack gets a further axis, on which a gap lies one standard deviation out.
        """
        means, variances = np.array([_mean_and_variance(column) for column in training.T]).T
        layer_spreads = np.sqrt(variances @ in_layer)
        factors = in_layer @ (weights / np.where(layer_spreads > 0, layer_spreads, np.inf))
        kept_traits = np.flatnonzero(factors)
        # As positions among the kept traits.
        traits_with_gaps = np.flatnonzero(np.isnan(training).any(axis=0)[kept_traits])
        spreads = (np.sqrt(variances) * factors)[kept_traits]
        return cls(
            kept_traits,
            means[kept_traits],
            factors[kept_traits],
            traits_with_gaps,
            spreads[traits_with_gaps],
        )

    @property
    def trait_of_axis(self) -> np.ndarray:
        """The trait that each axis measures. The last axes mark where some traits are missing."""
        return np.concatenate([self.kept_traits, self.kept_traits[self.traits_with_gaps]])

    def positions(self, traits: np.ndarray) -> np.ndarray:
        """Return the (row, axis) positions of rows with these (row, trait) traits.

        ``kept_traits`` picks those that count, which are centred and scaled by ``factors``. A
        missing one stands at the mean, and ``gap_offsets`` out along an axis of its own.
        """
        scaled = (traits[:, self.kept_traits] - self.means) * self.factors
        is_gap = np.isnan(scaled)
        scaled[is_gap] = 0
        return np.hstack([scaled, is_gap[:, self.traits_with_gaps] * self.gap_offsets])


def _mean_and_variance(trait: np.ndarray) -> tuple[float, float]:
    """Describe the known values of one trait. One that varies by rounding alone has no variance."""
    known = trait[~np.isnan(trait)].astype(float)
    if not known.size:
        return 0.0, 0.0
    varies = differ_beyond_rounding(known.min(), known.max(), trait.dtype)
    return known.mean(), known.var() if varies else 0.0


def offsets_from_nearest(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return each row's position less that of the point nearest to it. All are (row, axis)."""
    nearest = np.empty(len(rows), np.intp)
    for batch, partial_squares in _partial_squared_distances(rows, points):
        nearest[batch] = partial_squares.argmin(axis=1)
    # Subtracted afresh, as the product loses half the digits of a short distance.
    return rows - points[nearest]


def mean_distance(points: np.ndarray) -> float:
    """Return the mean distance between two of the (point, axis) points, which are in random order.

    Among many points, it is the mean distance from the first few thousand to all the others.
    """
    rows = points[:_MOST_POINTS_AVERAGED]
    total = 0.0
    for batch, squares in _partial_squared_distances(rows, points):
        squares += np.square(rows[batch]).sum(axis=1, keepdims=True)
        total += np.sqrt(np.maximum(squares, 0, out=squares), out=squares).sum()
    return total / (len(rows) * (len(points) - 1))


def held_out_distances(points: np.ndarray, folds: Sequence[Fold]) -> np.ndarray:
    """Return each held-out point's distance from the nearest that its fold was trained on.

    ``points`` is (point, axis), and a fold has two arrays of indices into it.
    A point that several folds hold out has the mean, and one that none holds out is left out.
    """
    sums, counts = np.zeros(len(points)), np.zeros(len(points))
    for held_out, trained_on in folds:
        offsets = offsets_from_nearest(points[held_out], points[trained_on])
        sums[held_out] += np.linalg.norm(offsets, axis=1)
        counts[held_out] += 1
    return sums[counts > 0] / counts[counts > 0]


def upper_whisker(values: np.ndarray) -> float:
    """Return the upper quartile plus 1.5 times the interquartile range, or the maximum if less.

    >>> upper_whisker(np.array([1, 2, 3, 4, 100])), upper_whisker(np.array([1, 2, 3, 4, 5]))
    (7.0, 5.0)
    """
    lower_quartile, upper_quartile = np.quantile(values, [0.25, 0.75])
    return float(min(upper_quartile + 1.5 * (upper_quartile - lower_quartile), values.max()))


def _partial_squared_distances(
    rows: np.ndarray, points: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield batches of rows, with their (row, point) squared distances less their own square.

    ``rows`` and ``points`` are (row, axis) and (point, axis). What is left out is the same for all
    of a row's points, and one matrix product gives the rest.
    """
    point_squares = np.einsum("pa,pa->p", points, points)
    for batch in even_slices(len(rows), BATCH_BYTES // (points.itemsize * len(points))):
        partial_squares = (-2 * rows[batch]) @ points.T
        partial_squares += point_squares
        yield batch, partial_squares
