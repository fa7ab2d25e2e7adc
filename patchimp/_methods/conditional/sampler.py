"""Make each point's new patches: what the other features say of it, plus its donor's residual."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchimp._core.strata import locations
from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Unit
from patchimp._methods.conditional import cautions
from patchimp._methods.conditional.class_donors import Candidates, ClassDonors
from patchimp._methods.conditional.normal_scores import PoolScores
from patchimp._methods.conditional.regression import regress
from patchimp._methods.conditional.store_scores import StoreScores


class _Feature(NamedTuple):
    numbers: list[int]  # its channels that have a residual
    weights: np.ndarray  # that give those, with its own classes among the others
    classes: list[int]
    class_donors: ClassDonors | None


class Sampler:
    """For the models that read the same cells of a store."""

    def __init__(
        self, stored: StoreScores, units: Sequence[Unit], scored: np.ndarray, seed: int
    ) -> None:
        self.channels, self.digest, self.seed = stored.channels, stored.digest, seed
        sets = [[n for n, c in enumerate(self.channels) if c.name in u.channels] for u in units]
        numbers = [[n for n in own if not self.channels[n].is_class] for own in sets]
        places = locations(stored.store)
        cautions.check_enough_points(stored, places, sets)
        # A group with classes and numbers draws its classes first, and its numbers given those.
        distinct = list(dict.fromkeys(map(tuple, sets + numbers)))
        found, covariance = regress(stored, [list(own) for own in distinct])
        fits = dict(zip(distinct, found, strict=True))
        self.explained = np.array([fits[tuple(own)].explained for own in sets])
        cautions.name_near_copies(stored, covariance, sets, self.explained)

        candidates = Candidates(stored, scored, places) if sets != numbers else None
        self.features = []
        for own, numeric in zip(sets, numbers, strict=True):
            classes, class_donors = [n for n in own if n not in numeric], None
            if classes and candidates:
                weights = fits[tuple(own)].weights[:, np.isin(own, classes)]
                class_donors = ClassDonors(stored, candidates, classes, weights)
            of_numbers = fits[tuple(numeric)].weights
            self.features.append(_Feature(numeric, of_numbers, classes, class_donors))
        self.rounds = _disjoint(sets)

    def new_rows(
        self, pool: Pool, scores: PoolScores, units: list[int], draws: slice
    ) -> dict[str, Any]:
        """A row for each draw and point, in which each of these disjoint units is drawn anew."""
        size, donors = len(pool.rows), pool.donors[draws]
        own = np.tile(np.arange(size), len(donors))
        new = {name: values[own] for name, values in pool.values.items()}
        features = [self.features[unit] for unit in units]
        residuals = iter(scores.weighted(np.concatenate([f.weights for f in features], axis=1)))
        for feature in features:
            shifts = self._draw_classes(feature, pool, scores, draws, new)
            for number, shift in zip(feature.numbers, shifts, strict=True):
                whole = scores.whole[number]
                residual = next(residuals) + 0 * whole  # so that it is missing where the cell is
                moved = residual[donors]
                moved += whole[:size] - residual[:size]
                moved = moved.reshape(len(own), -1)
                self._write(number, new, moved if shift is None else moved - shift)
        return new

    def _draw_classes(
        self,
        feature: _Feature,
        pool: Pool,
        scores: PoolScores,
        draws: slice,
        new: Mapping[str, Any],
    ) -> Sequence[np.ndarray | None]:
        """Write a feature's new classes, and give what they do to the residuals of its numbers."""
        if feature.class_donors is None:
            return [None] * len(feature.numbers)
        salt = np.random.default_rng(self.seed).integers(2**63)
        lots = pd.util.hash_array(pool.labels.astype(np.int64) ^ salt)
        nearest = feature.class_donors.donors(scores, pool.rows, lots / 2.0**64)
        turns = np.arange(len(pool.donors))[draws, None] + (lots % np.uint64(2**31)).astype(int)
        donors = nearest[np.arange(len(nearest)), turns % nearest.shape[1]].ravel()
        channels = [self.channels[number] for number in feature.classes]

        def terms() -> list[np.ndarray]:
            weights = feature.weights[:, :, feature.classes]
            return PoolScores(channels, new).weighted(weights) if feature.numbers else []

        before = terms()
        feature.class_donors.give(new, donors)
        return [after - own for after, own in zip(terms(), before, strict=True)]

    def _write(self, number: int, new: Mapping[str, Any], scores: np.ndarray) -> None:
        """A cell that the point or its donor lacks stays as it is."""
        channel = self.channels[number]
        cells = channel.cells(new)
        scores = scores.reshape(cells.shape)
        if (missing := np.isnan(scores)).any():
            cells[~missing] = channel.values_at(scores[~missing])
        else:
            cells[:] = channel.values_at(scores)


def _disjoint(sets: Sequence[list[int]]) -> list[list[int]]:
    """Rounds of units that share no channel, as one made-up row holds one value of each."""
    rounds: list[tuple[list[int], set[int]]] = []
    for unit, own in enumerate(sets):
        free = next((one for one in rounds if one[1].isdisjoint(own)), None)
        if free is None:
            rounds.append(free := ([], set()))
        free[0].append(unit)
        free[1].update(own)
    return [units for units, _ in rounds]
