"""The work of a run, and its two stages: predict blocks of points, then score slabs of features.

Both meet in each model's cube of predictions, (case, row, output). Case 0 is the baseline, and
each feature's draws follow.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from patchimp._metrics import Scorer
from patchimp._models.route import Tick, pool_of
from patchimp._models.runner import Runner

_FEWEST_ROWS_FOR_AN_OUTLIER = 20


@dataclass(frozen=True)
class Cohort:
    """The rows that some models are scored on, as positions in the store, in ring order."""

    rows: np.ndarray
    donors: np.ndarray  # (draw, row)
    models: Sequence[int]


@dataclass(frozen=True)
class Entry:
    """One model of the run. Its arrays follow its cohort's rows."""

    runner: Runner
    scorer: Scorer
    cohort: int
    expected: np.ndarray | None
    plausible: np.ndarray | None  # (low or high, target): predictions beyond are outliers


class Outlier(NamedTuple):
    """A wild prediction that makes most of one case's squared error."""

    share: float
    point: int
    value: float
    feature: str | None


class Outcome(NamedTuple):
    """A slab of one model's features, or with a leading axis for models, all of them."""

    prediction: Any  # (feature, draw, point, output), over the result's points
    skill: Any  # (feature, draw, metric, target)
    extremes: Any  # (low or high, output)
    outlier: Any


@dataclass(frozen=True)
class Job:
    entries: Sequence[Entry]
    cohorts: Sequence[Cohort]
    labels: np.ndarray  # of all the store's points
    points: np.ndarray  # the positions that any model is scored on, sorted
    features: int
    draws: int

    @property
    def cases(self) -> int:
        return 1 + self.features * self.draws

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(entry.runner.reference for entry in self.entries))

    @property
    def outputs(self) -> int:
        return self.entries[0].runner.outputs.width

    def predictions_in(self, cohort: int, rows: slice) -> int:
        return (rows.stop - rows.start) * self.cases * len(self.cohorts[cohort].models)

    def pool(self, cohort: int, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """The store's rows that a block needs, and its donors' positions among them."""
        return pool_of(self.cohorts[cohort].rows[rows], self.cohorts[cohort].donors[:, rows])

    def predict(
        self,
        models: Sequence[int],
        rows: slice,
        take: Callable[[np.ndarray], Mapping[str, Any]],
        tick: Tick,
    ) -> Iterator[np.ndarray]:
        """Yield the cube of each of these models of one cohort, for a block of its rows."""
        pool, donors = self.pool(self.entries[models[0]].cohort, rows)
        sources, labels = take(pool), self.labels[pool[: donors.shape[1]]]
        for entry in (self.entries[model] for model in models):
            if entry.expected is not None:
                spread = float(entry.expected.std())
                entry.runner.check_expected(sources, labels, entry.expected[rows], spread)
            yield entry.runner.predict(sources, donors, labels, tick)

    def ring_positions(self, cohort: int) -> np.ndarray:
        """Where each of the result's points stands among a cohort's rows; -1 if it is not there."""
        rows = self.cohorts[cohort].rows
        positions = np.full(len(self.labels), -1)
        positions[rows] = np.arange(len(rows))
        return positions[self.points]

    def case_range(self, features: slice | None) -> slice:
        """The cases of a slab of features, or of the baseline."""
        if features is None:
            return slice(0, 1)
        return slice(1 + features.start * self.draws, 1 + features.stop * self.draws)

    def score(self, model: int, features: slice | None, blocks: Sequence[np.ndarray]) -> Outcome:
        """Score a slab, given its cases from every block, and put it in the store's order."""
        entry = self.entries[model]
        cube = np.concatenate(blocks, axis=1)
        cube = cube.reshape(-1, 1 if features is None else self.draws, *cube.shape[1:])
        skill = np.moveaxis(entry.scorer(cube), 0, 2)
        extremes = np.stack([cube.min(axis=(0, 1, 2)), cube.max(axis=(0, 1, 2))])

        ring_position = self.ring_positions(entry.cohort)
        prediction = cube.take(ring_position, axis=2).astype(self.dtype, copy=False)
        prediction[:, :, ring_position < 0] = np.nan
        return Outcome(prediction, skill, extremes, self._outlier(entry, features, cube, extremes))

    def _outlier(
        self, entry: Entry, features: slice | None, cube: np.ndarray, extremes: np.ndarray
    ) -> Outlier | None:
        if entry.plausible is None or cube.shape[2] < _FEWEST_ROWS_FOR_AN_OUTLIER:
            return None
        low, high = entry.plausible
        to_units = entry.runner.scale.to_units
        bounds = to_units(extremes.astype(float))
        if ((bounds >= low) & (bounds <= high)).all():
            return None
        units = to_units(cube.astype(float))
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(np.square(units - entry.scorer.observed))
            errors *= entry.scorer.weights[:, None]
            shares = np.nan_to_num(errors / errors.sum(axis=2, keepdims=True))
        shares[(units >= low) & (units <= high)] = 0
        worst = np.unravel_index(shares.argmax(), shares.shape)
        if shares[worst] <= 0.5:
            return None
        return Outlier(
            float(shares[worst]),
            int(self.labels[self.cohorts[entry.cohort].rows[worst[2]]]),
            float(units[worst]),
            None if features is None else entry.runner.names[features.start + worst[0]],
        )


def split_outcomes(outcomes: Sequence[Outcome], models: int) -> tuple[Outcome, Outcome]:
    """Those of the baseline and of the swaps, from each model's baseline and slabs in turn."""
    step = len(outcomes) // models
    by_model = [outcomes[start : start + step] for start in range(0, len(outcomes), step)]
    return _joined([own[:1] for own in by_model]), _joined([own[1:] for own in by_model])


def _joined(slabs: Sequence[Sequence[Outcome]]) -> Outcome:
    def join(field: str) -> Any:
        if getattr(slabs[0][0], field) is None:  # it is on disk
            return None
        return np.block([[[[[getattr(slab, field)[None]]]] for slab in own] for own in slabs])

    return Outcome(
        join("prediction"),
        join("skill"),
        np.stack([np.concatenate([slab.extremes for slab in own]) for own in slabs]),
        [[slab.outlier for slab in own if slab.outlier] for own in slabs],
    )
