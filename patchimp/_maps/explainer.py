"""The prediction and the Shapley values of any rows, from the same few donors.

A row's value is the mean over the donors of Δ(row, donor) + φ(donor). Shares change sign when a
pair changes places, so the donors' mean φ is minus the background's mean share against them. That
is one number for each feature, found once from every background point.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.arrays import even_slices
from patchimp._core.errors import PatchimpError, listing
from patchimp._core.scheduler import Scheduler
from patchimp._core.threads import one_thread
from patchimp._engine.graph import Progress, TaskGraph, delivered
from patchimp._engine.shipment import Shipment
from patchimp._inputs.parts import Part
from patchimp._inputs.pool import Pool, Tick, row_bytes
from patchimp._maps.covariates import Values
from patchimp._maps.spanning import distances, spanning, traits
from patchimp._methods.shapley.attribution import Attribution
from patchimp._methods.shapley.gradients import warn_of_gaps
from patchimp._metrics.scale import ANY_SCALE, on_unlike_scales
from patchimp._report.ensembles import mean_of_models
from patchimp._routes.runner import Runner
from patchimp._routes.validity import check_valid

BATCH_BYTES = 16 << 20  # of a batch's patches, and again of its walks
FIRST_UNIT = 2  # among a row's cases
_CANDIDATES = 1024
_PILOT_ROWS, _PILOT_DRAWS = 64, 2


class Explainer:
    def __init__(self, question: Attribution, background: Values, labels: np.ndarray) -> None:
        self.question = question
        self.runners, self.orders = question.runners, question.orders
        self.units, self.method = question.units, question.method
        self.weights = question.study.ensemble_weights
        self.exclusive = question.targets.kind == "multiclass"
        self.width = self.runners[0].bound.outputs.width
        walks = 8 * question.predictions * self.width
        self.batch_rows = max(BATCH_BYTES // max(row_bytes(background), walks), 1)
        self.background, self.labels = Pool.alone(background, labels, labels), labels
        # Any donors serve for a trial, until `settle` has been called.
        self.donors = self.trial(question.draws)
        self.offsets, self.mean_prediction = np.zeros(1), np.zeros(self.width)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"background": None}

    def check_here(self) -> None:
        for runner in self.runners:
            runner.check_same_here()

    def summed_shares(self, tick: Tick, pool: Pool) -> tuple[np.ndarray, np.ndarray]:
        """A task: some background rows' shares, summed over the rows and summed over the units."""
        shares = self._shares_by_model(pool)
        return shares.sum(axis=2, keepdims=True), shares.sum(axis=1)

    def trial(self, count: int) -> Pool:
        """So many of the background's rows."""
        return _some_rows(self.background, np.arange(count) % len(self.labels))

    def settle(self, covers: Mapping[str, Part], scheduler: Scheduler) -> None:
        """Find the mean prediction, choose the donors, and find their mean values."""
        batches = even_slices(len(self.labels), min(self.batch_rows, 256))
        pools = [_some_rows(self.background, own) for own in batches]
        with one_thread():
            self.baselines = [
                np.vstack([own.bound.predict_unswapped(p) for p in pools]) for own in self.runners
            ]
        for runner, baseline in zip(self.runners, self.baselines, strict=True):
            check_valid(runner.bound.outputs, baseline[None], self.labels)
        self._check_one_scale()
        self.mean_prediction = np.average(np.mean(self.baselines, 1, float), 0, self.weights)
        self._choose_donors(covers)
        self._find_offsets(pools, scheduler)

    def _choose_donors(self, covers: Mapping[str, Part]) -> None:
        seed, draws = self.method.seed, len(self.orders)
        # By label, so that the store's order does not matter.
        rows = np.random.default_rng([seed, 5]).permutation(np.argsort(self.labels))[:_CANDIDATES]
        candidates = _some_rows(self.background, rows)
        of_units = traits(candidates.values, covers, self.units)
        apart = distances(of_units, self._rough_importance(candidates))
        self.donors = _some_rows(candidates, spanning(apart, draws, seed))
        self.orders = self.orders[: len(self.donors.rows)]

    def _find_offsets(self, pools: list[Pool], scheduler: Scheduler) -> None:
        """The donors' mean values, from the shares of all the background against them."""
        scheduler = scheduler.for_models(self.question.takes_turns)
        graph = TaskGraph(Shipment(self), scheduler, Progress("Background", "points"))
        tasks = [graph.add(Explainer.summed_shares, pool, work=len(pool.rows)) for pool in pools]
        with delivered(graph.shipment, scheduler):
            unit_sums, of_rows = zip(*graph.compute(tasks), strict=True)
        of_units = sum(unit_sums)
        self.offsets = -np.average(of_units, 0, self.weights) / len(self.labels)
        if self.method.estimator == "gradients":
            gaps = self.baselines - np.hstack(of_rows)
            gaps -= gaps.mean(axis=1, keepdims=True)
            warn_of_gaps([own.bound.name for own in self.runners], gaps, np.array(self.baselines))

    def _check_one_scale(self) -> None:
        is_free = self.runners[0].bound.scale.name in ANY_SCALE
        if is_free and on_unlike_scales(np.array(self.baselines), self.weights or 1):
            raise PatchimpError(
                f"The outputs of {listing(own.bound.name for own in self.runners)} are on "
                "different scales, so their mean would follow only the widest. Map them apart, or "
                "put their outputs on one scale."
            )

    def _rough_importance(self, candidates: Pool) -> np.ndarray:
        spreads = np.zeros(len(self.units))
        for own in even_slices(min(len(candidates.rows), _PILOT_ROWS), self.batch_rows):
            some = _some_rows(candidates, own)
            pool = Pool.among(some.values, some.rows, some.labels, _PILOT_DRAWS)
            for model in range(len(self.runners)):
                with one_thread():
                    shares = self.question.pair_shares(model, pool, self.orders[:_PILOT_DRAWS])
                spreads += np.square(shares, dtype=float).sum(axis=(0, 2, 3))
        # Rounded, so that another machine's rounding does not choose other donors.
        return np.round(np.sqrt(spreads / (spreads.max() or 1)), 2) + 0.01

    def explain(self, pool: Pool) -> np.ndarray:
        """(case, row, output): the prediction in the target's units, the gap, and the values.

        The gap is what the values leave of the prediction, which is nothing unless they come from
        gradients. All are means over the models, and NaN for a row that any cannot predict.
        """
        outputs = [_outputs_or_nan(runner, pool).astype(float) for runner in self.runners]
        outputs = [np.where(np.isinf(own), np.nan, own) for own in outputs]  # or `clip` hides it
        pairs = zip(self.runners, outputs, strict=True)
        in_units = [runner.bound.scale.to_units(own, self.exclusive) for runner, own in pairs]
        prediction, output = (mean_of_models(own, self.weights) for own in (in_units, outputs))
        known = np.flatnonzero(np.isfinite(prediction).all(axis=1))
        cases = np.full((FIRST_UNIT + len(self.units), *prediction.shape), np.nan, np.float32)
        if known.size:
            rows = slice(None) if known.size == len(prediction) else known
            shares = self._shares_by_model(_some_rows(pool, rows))
            values = mean_of_models(shares, self.weights) + self.offsets
            gap = output[rows] - self.mean_prediction - values.sum(axis=0)
            cases[0, rows], cases[1, rows], cases[FIRST_UNIT:, rows] = prediction[rows], gap, values
        return cases

    def _shares_by_model(self, pool: Pool) -> np.ndarray:
        """(model, unit, row, output) means over the donors."""
        draws = np.arange(len(self.orders)).repeat(len(pool.rows)).reshape(len(self.orders), -1)
        pool = pool.donated_by(self.donors.values, draws)
        models = range(len(self.runners))
        return np.array(
            [self.question.pair_shares(m, pool, self.orders).mean(0, float) for m in models]
        )


def _outputs_or_nan(runner: Runner, pool: Pool) -> np.ndarray:
    """The model's outputs, and NaN for the rows whose missing values it refuses."""
    try:
        return runner.bound.predict_unswapped(pool)
    except ValueError:
        parts = runner.bound.inputs.parts
        missing = np.hstack([_missing(part.select(pool.values[part.source])) for part in parts])
        if not missing.any():
            raise
    found = np.full((len(missing), runner.bound.outputs.width), np.nan)
    patterns, pattern_of = np.unique(np.packbits(missing, axis=1), axis=0, return_inverse=True)
    for number, pattern in enumerate(patterns):
        rows = np.flatnonzero(pattern_of.ravel() == number)
        try:
            found[rows] = runner.bound.predict_unswapped(_some_rows(pool, rows))
        except ValueError:
            if not pattern.any():
                raise
    return found


def _missing(values: Any) -> np.ndarray:
    """Whether each (row, channel) lacks any cell, and whether it lacks all."""
    missing = np.asarray(pd.isna(values))
    missing = missing.reshape(len(missing), missing.shape[1] if missing.ndim > 1 else 1, -1)
    return np.hstack([missing.any(axis=2), missing.all(axis=2)])


def _some_rows(pool: Pool, rows: Any) -> Pool:
    values = {name: own[rows] for name, own in pool.values.items()}
    return Pool.alone(values, pool.rows[rows], pool.labels[rows]).metered(pool.tick)
