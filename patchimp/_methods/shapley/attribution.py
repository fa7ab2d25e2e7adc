"""The question: tasks measure the shares of pairs, which reduce to the points' values and SAGE."""

import json
from collections.abc import Sequence
from functools import cached_property
from math import ceil
from typing import Literal, NamedTuple, Protocol

import numpy as np
import xarray as xr

from patchimp._core.arrays import digest, even_slices
from patchimp._core.budgets import TASK_BYTES
from patchimp._core.errors import PatchimpError
from patchimp._core.threads import one_thread
from patchimp._inputs.centres import centre_values
from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Unit, check_no_overlap
from patchimp._methods.donors import Donors
from patchimp._methods.question import Question, Reduced, Settings, Slab, Variables
from patchimp._methods.scales import warn_of_certainty
from patchimp._methods.shapley.background import (
    DrawBatch,
    FamilyBackground,
    donor_positions,
    fresh_cycles,
)
from patchimp._methods.shapley.donor_graph import DonorGraph
from patchimp._methods.shapley.pairs import (
    WalkSteps,
    feature_orders,
    orders_walked,
    pair_shares,
    predictions_for_a_pair,
    steps_of,
)
from patchimp._methods.shapley.sage import Sage
from patchimp._methods.shapley.trees import TreesAtPoints, trees_at_points
from patchimp._methods.study import Study
from patchimp._routes.validity import check_valid

_VALUES_IN_CACHE = 1 << 15
_FEWEST_FEATURES_IN_A_SOLVE = 4
_PREDICTIONS_IN_A_STEP = 4  # two sides of two ways


class ShapleySettings(Settings, Protocol):
    """What the question needs of `Shapley`."""

    @property
    def estimator(self) -> Literal["swaps", "gradients"]: ...

    @property
    def metric(self) -> str | None: ...

    @property
    def seed(self) -> int: ...


class Measured(NamedTuple):
    """What a model gives for one batch of pairs."""

    baseline: np.ndarray | None  # (row, output); it may be None unless the batch has draw 0
    sections: list[np.ndarray]  # of the cases, each (unit, draw, ..., row, output)


class Attribution(Question[ShapleySettings]):
    """The cases are the baseline, each unit's shares and, for SAGE, each unit's `WalkSteps`.

    A model gets all the rows of its `FamilyBackground`. The cases of a pair that it skips are 0.

    If any model is a sum of trees, the `TreesAtPoints.cases` come last. Such a model's shares are
    only those of its remainder.
    """

    result_kind = "attribution"
    wants_exact = True
    compact_variables = ("absolute_attribution", "sage")

    def __init__(self, method: ShapleySettings, study: Study) -> None:
        """Make a unit of every feature, and choose the order of each draw's walks.

        SAGE, each feature's share of the loss explained, is measured too where there is a target.
        It needs probabilities, which a classifier's raw scores are not.
        """
        # A value depends on all the features, so those that were not chosen walk too, unreported.
        all_features = study.features | study.other_features
        check_no_overlap(
            all_features,
            consequence="and a prediction can only be shared out among groups that do not",
        )
        units = [Unit(name, frozenset(channels)) for name, channels in all_features.items()]
        super().__init__(method, study, units)
        self.names = list(study.features)
        self.labels = study.labels
        self.ranked_by = method.metric or "attribution"

        # Orders are drawn for the sorted names, so that choosing features does not change them.
        unit_numbers = {unit.name: number for number, unit in enumerate(units)}
        units_in_name_order = np.array([unit_numbers[name] for name in sorted(unit_numbers)])
        name_orders = feature_orders(len(units), self.draws, method.seed)
        self.orders = units_in_name_order[name_orders]  # (draw, unit)
        self.orders_per_draw = len(orders_walked(self.orders))

        gives_scores = any(bound.scale.name == "scores" for bound in self.models)
        has_target = not np.isnan(self.targets.observed[study.points]).all()
        self.has_sage = method.estimator == "swaps" and has_target and not gives_scores
        self._check_metric(gives_scores)
        predicted_row_count = sum(map(len, self.family_rows))
        self._has_folds = predicted_row_count > sum(len(bound.rows) for bound in self.models)
        self.has_sparse_cases = self._has_folds
        # The last model for which `_values_of_all_units` was asked, with those values.
        self._last_solved: tuple[int, np.ndarray] | None = None

    def _check_metric(self, gives_scores: bool) -> None:
        """Refuse a SAGE metric that does not suit the target, or a model that gives raw scores."""
        asked, kind = self.method.metric, self.targets.kind
        if asked and gives_scores:
            raise PatchimpError(
                "transform='scores' gives no probabilities, so there is no loss for SAGE to share "
                "out. Leave out `metric`."
            )
        suitable = "mse" if kind == "continuous" else "brier"
        if asked not in (None, suitable):
            raise PatchimpError(f"SAGE for a {kind} target is metric={suitable!r}, not {asked!r}.")

    def __getstate__(self) -> dict[str, object]:
        """Send workers the backgrounds, which only the study can make, but no cached values."""
        return super().__getstate__() | {"_last_solved": None, "backgrounds": self.backgrounds}

    def settings(self) -> dict[str, object]:
        settings = super().settings()
        del settings["error"]  # which only a map heeds
        return settings

    # Who meets whom.

    def donors(self, rows: np.ndarray) -> Donors:
        return fresh_cycles(rows, self.labels, self.draws, self.method.seed)

    def predicted_rows(self, model: int) -> np.ndarray:
        """Return all the rows of a model's family, as its background needs them too."""
        return self.family_rows[model]

    @cached_property
    def backgrounds(self) -> list[FamilyBackground]:
        """The background of each model. Those of one family share their donors."""
        donors_by_rows_digest: dict[str | None, np.ndarray] = {}
        backgrounds = []
        for bound, rows in zip(self.models, self.family_rows, strict=True):
            rows_digest = digest([rows])
            if rows_digest not in donors_by_rows_digest:
                donors_by_rows_digest[rows_digest] = donor_positions(self.donors(rows))
            is_scored = np.isin(rows, bound.rows)
            backgrounds.append(
                FamilyBackground(rows, donors_by_rows_digest[rows_digest], is_scored)
            )
        return backgrounds

    # Predicting.

    @cached_property
    def trees(self) -> list[TreesAtPoints | None]:
        """The tables of each model that is a sum of trees. Counting the `cases` makes them."""
        with one_thread():
            return trees_at_points(self.study, self.runners, self.family_rows)

    @property
    def cases(self) -> int:
        """How many cases a row has. Tables of trees add each unit's value and background effect."""
        tree_cases = 2 * len(self.units) if any(self.trees) else 0
        return self._first_tree_case + tree_cases

    @property
    def _first_tree_case(self) -> int:
        """The number of cases before those from trees' tables: baseline, shares and SAGE's."""
        step_cases = self._sage_cases_of_a_unit if self.has_sage else 0
        return 1 + len(self.units) * (self.draws + step_cases)

    @property
    def cases_of_a_feature(self) -> int:
        """A feature's shares and, under folds, the predictions around its swaps that SAGE needs."""
        # Only under folds are the steps much larger than the result, and worth smaller slabs.
        counts_steps = self.has_sage and self._has_folds
        return self.draws + (self._sage_cases_of_a_unit if counts_steps else 0)

    @property
    def _sage_cases_of_a_unit(self) -> int:
        """How many predictions SAGE keeps for a unit: before and after its swap in every walk."""
        return self.draws * self.orders_per_draw * _PREDICTIONS_IN_A_STEP

    @cached_property
    def predictions(self) -> int:
        """How many predictions a row takes. Under folds that is a mean, as pairs are skipped."""
        if not self._has_folds:
            return self.draws * self._predictions_for_a_pair()
        row_count = sum(map(len, self.family_rows))
        pair_count = sum(int(background.is_measured().sum()) for background in self.backgrounds)
        return ceil(pair_count * self._predictions_for_a_pair() / row_count)

    def _predictions_for_a_pair(self) -> int:
        """Count the predictions that one row and one donor take."""
        return predictions_for_a_pair(len(self.units))

    def pair_shares(self, model: int, pool: Pool, orders: np.ndarray) -> np.ndarray:
        """Return the (draw, unit, row, output) shares of any rows and donors.

        ``orders`` is (draw, unit): the order in which each draw's walks take the units.
        """
        return pair_shares(self.runners[model], pool, orders)

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Return a pool's (case, row, output) cases.

        The baseline comes first. Then come the sections that `_measure` gives, such as each unit's
        shares, and last whatever comes from the tables of a sum of trees.
        """
        row_shape = len(pool.rows), self.width
        cases = np.zeros((self.cases, *row_shape), self.runners[model].sample_predictions.dtype)
        trees = self.trees[model]
        if trees is not None:
            cases[self._first_tree_case :] = trees.cases(pool)
            if not trees.exact.is_cut and not self.has_sage:  # so no pair needs predicting
                cases[0] = trees.exact.predict(pool)
                check_valid(self.models[model].outputs, cases[:1], pool.labels)
                pool.tick(len(pool.rows) * self.predictions)
                return cases
        for batch in self.backgrounds[model].batches(pool):
            baseline, sections = self._measure(model, batch)
            if batch.draws.start == 0:
                cases[0, batch.rows_in_pool] = baseline
            first_case = 1
            for section in sections:
                unit_count, _, *walk_shape = section.shape[:-2]
                shape = unit_count, self.draws, *walk_shape
                stop = first_case + int(np.prod(shape))
                section_in_cases = cases[first_case:stop].reshape(*shape, *row_shape)
                section_in_cases[:, batch.draws][..., batch.rows_in_pool, :] = section
                first_case = stop
        return cases

    def _measure(self, model: int, batch: DrawBatch) -> Measured:
        """Predict a batch of pairs, and return their (unit, draw, row, output) shares.

        For SAGE, a second section holds the predictions before and after each unit's swap in the
        walks. A sum of trees gives the shares of only its remainder.
        """
        runner, pool, orders = self.runners[model], batch.pool, self.orders[batch.draws]
        trees = self.trees[model]
        if not self.has_sage:
            if trees is None:
                by_draw = self.pair_shares(model, pool, orders)
            else:
                by_draw = trees.exact.remainder_shares(pool)
            baseline = runner.predict(pool, [])[0] if batch.draws.start == 0 else None
            return Measured(baseline, [by_draw.swapaxes(0, 1)])
        walk_steps = steps_of(runner, pool, orders)
        uncounted_pool = pool.metered(lambda _: pool.tick(0))  # the steps have counted these pairs
        if trees is None:
            exact_shares = runner.exact_shares(uncounted_pool)
        else:
            exact_shares = trees.exact.remainder_shares(uncounted_pool)
        shares = walk_steps.shares() if exact_shares is None else exact_shares.swapaxes(0, 1)
        return Measured(walk_steps.baseline(orders), [shares, walk_steps.predictions])

    # Reducing.

    def variables(self) -> Variables:
        by_point = "model", "feature", "point"
        by_draw = "model", "feature", "draw", "point"
        variables: Variables = {
            "attribution": ((*by_point, *self.by_output), self.dtype),
            "attribution_se": ((*by_point, *self.by_output), self.dtype),
            "mean_prediction": (("model", *self.by_output), float),
            "baseline_prediction": (("model", "point", *self.by_output), self.dtype),
            "absolute_attribution": ((*by_draw, *self.by_output), self.dtype),
        }
        if self.has_sage:
            variables["sage"] = ((*by_draw, *self.by_target), self.dtype)
        if any(self.trees):
            variables["exact"] = (("model",), bool)
            variables["background_effect"] = ((*by_point, *self.by_output), self.dtype)
        return variables

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        """Turn a slab's shares into its points' Shapley values, with their errors and SAGE.

        A value is the least-squares solution on the graph of rows and donors, plus any part that
        came from the tables of a sum of trees.
        """
        background = self.backgrounds[slab.model]
        graph, scored = background.graph(), background.scored_index
        (baseline,) = slab.read(slice(0, 1))  # (row, output)
        shares = self._read_shares(slab, slab.features)  # (unit, draw, row, output)
        from_tables = self._read_tree_values(slab, slab.features)  # (unit, row, output)
        feature_count, scored_shape = len(shares), baseline[scored].shape

        solved = np.empty((feature_count, *baseline.shape))  # (feature, row, output)
        values, standard_errors = np.empty((2, feature_count, *scored_shape))
        absolute_values = np.empty((feature_count, self.draws, *scored_shape), shares.dtype)
        features_at_once = max(_FEWEST_FEATURES_IN_A_SOLVE, _VALUES_IN_CACHE // baseline.size)
        for features in even_slices(feature_count, features_at_once):
            shares_by_row = _by_draw_and_row(shares[features])
            solved_by_row = graph.solve(shares_by_row)  # (row, unit, output)
            from_tables_by_row = from_tables[features].swapaxes(0, 1)
            estimates = graph.estimates(shares_by_row, solved_by_row, scored, from_tables_by_row)
            solved[features] = (from_tables_by_row + solved_by_row).swapaxes(0, 1)
            values[features] = estimates.values.swapaxes(0, 1)
            standard_errors[features] = estimates.standard_errors.swapaxes(0, 1)
            absolute_values[features] = np.moveaxis(estimates.absolute_values, 2, 0)

        reduced = {
            "attribution": values,
            "attribution_se": standard_errors,
            "absolute_attribution": absolute_values,
            "mean_prediction": baseline.mean(axis=0, dtype=float),
            "baseline_prediction": baseline[scored],
        }
        if self.has_sage:
            reduced["sage"] = self._sage_by_row(slab, graph, solved, baseline[scored])
        if any(self.trees):
            trees = self.trees[slab.model]
            reduced["exact"] = np.array(trees is not None and not trees.exact.is_cut)
            reduced["background_effect"] = self._read_background_effects(slab)[:, scored]
        return reduced

    def _read_tree_values(self, slab: Slab, units: slice) -> np.ndarray:
        """Return the (unit, row, output) part of some values that came from a model's tables."""
        if self.trees[slab.model] is None:
            return np.zeros((units.stop - units.start, len(self.family_rows[slab.model]), 1))
        first_case = self._first_tree_case
        return slab.read(slice(first_case + units.start, first_case + units.stop))

    def _read_background_effects(self, slab: Slab) -> np.ndarray:
        """Return what each row does, as part of the background, to the slab's features' values.

        The result is (feature, row, output). It is 0 unless the model is a sum of trees.
        """
        first_case = self._first_tree_case + len(self.units)
        return slab.read(slice(first_case + slab.features.start, first_case + slab.features.stop))

    def _read_shares(self, slab: Slab, units: slice) -> np.ndarray:
        """Return some units' (unit, draw, row, output) shares."""
        cases = slab.read(self.cases_of(units))
        return cases.reshape(-1, self.draws, *cases.shape[1:])

    def _read_walk_steps(self, slab: Slab, units: slice) -> WalkSteps:
        """Return the predictions before and after some units' swaps, in the space of the loss."""
        first_case = 1 + len(self.units) * self.draws
        cases_per_unit = self._sage_cases_of_a_unit
        cases = slab.read(
            slice(
                first_case + units.start * cases_per_unit, first_case + units.stop * cases_per_unit
            )
        )
        cases = self._in_space_of_loss(slab.model, cases)
        ways, sides = 2, 2  # away and back; before and after the swap
        walk_shape = self.draws, self.orders_per_draw, ways, sides
        return WalkSteps(cases.reshape(-1, *walk_shape, *cases.shape[1:]))

    def _gives_logits(self, model: int) -> bool:
        return self.models[model].scale.name == "logits"

    def _in_space_of_loss(self, model: int, predicted: np.ndarray) -> np.ndarray:
        """Turn logits into the probabilities that the Brier score needs. Other outputs stay."""
        if not self._gives_logits(model):
            return predicted
        are_rival_classes = self.targets.kind == "multiclass"
        return self.models[model].scale.to_units(predicted, are_rival_classes)

    def _observed_in_space_of_loss(self, model: int) -> np.ndarray:
        """Return the target at a model's scored rows, as (row, output)."""
        bound = self.models[model]
        observed = self.targets.observed[bound.rows]
        if self.targets.kind == "multiclass":
            is_of_class = observed == np.arange(self.width)
            return np.where(np.isnan(observed), np.nan, is_of_class)
        if self.targets.kind == "binary" or self._gives_logits(model):
            return observed
        return bound.scale.forward(observed)

    def _sage_by_row(
        self, slab: Slab, graph: DonorGraph, solved: np.ndarray, baseline: np.ndarray
    ) -> np.ndarray:
        """Return a slab's (feature, draw, scored row[, target]) fall in the loss, which is SAGE.

        ``solved`` holds the slab's (feature, row, output) Shapley values, and ``baseline`` the
        scored rows' predictions.
        """
        if len(solved) < len(self.units) or self._gives_logits(slab.model):
            solved = self._values_of_all_units(slab, graph)
        sage = Sage(
            graph,
            self.backgrounds[slab.model].scored_index,
            orders_walked(self.orders),
            shapley_values=solved,
            observed=self._observed_in_space_of_loss(slab.model),
            predicted=self._in_space_of_loss(slab.model, baseline),
        )
        loss_falls = sage.loss_falls(slab.features, self._read_walk_steps(slab, slab.features))
        return loss_falls.sum(axis=-1) if self.targets.kind == "multiclass" else loss_falls

    def _values_of_all_units(self, slab: Slab, graph: DonorGraph) -> np.ndarray:
        """Return the (unit, row, output) Shapley values in the space of the loss.

        All the slabs of a model need them, so the last (model, values) are kept.
        """
        last_solved = self._last_solved  # read once, as another thread may replace it
        if last_solved is not None and last_solved[0] == slab.model:
            return last_solved[1]
        values = np.empty((len(self.units), graph.row_count, self.width))
        unit_bytes = self.draws * values[0].nbytes
        for units in even_slices(len(self.units), TASK_BYTES // unit_bytes):
            if self._gives_logits(slab.model):
                shares = self._read_walk_steps(slab, units).shares()
                values[units] = 0
            else:
                shares = self._read_shares(slab, units)
                values[units] = self._read_tree_values(slab, units)
            values[units] += graph.solve(_by_draw_and_row(shares)).swapaxes(0, 1)
        self._last_solved = slab.model, values
        return values

    def warn(self, reduced: Reduced, notes: Sequence[object]) -> None:
        """Warn if a probability so near 0 or 1 was turned into a logit that it may outweigh all."""
        warn_of_certainty(self.models, list(reduced["baseline_prediction"].values))

    def finish(self, reduced: Reduced) -> Reduced:
        """Add each feature's value at each point's centre cell, with the names of any classes."""
        study = self.study
        parts = [part for bound in self.models for part in bound.inputs.parts]
        values, class_names_by_feature = centre_values(
            study.store, parts, study.features, study.points
        )
        attributes = {"classes": json.dumps(class_names_by_feature)}
        return reduced | {"feature_value": xr.Variable(("feature", "point"), values, attributes)}


def _by_draw_and_row(shares: np.ndarray) -> np.ndarray:
    """Turn (unit, draw, row, output) shares into the (draw, row, unit, output) of a solve."""
    return np.ascontiguousarray(np.moveaxis(shares, 0, 2))
