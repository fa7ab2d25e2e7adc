"""The question: the shares of each pair from the tasks, then the points' values and SAGE."""

import json
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.arrays import even_slices
from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.centres import centre_values
from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Features, Unit
from patchimp._methods.donors import Donors
from patchimp._methods.question import Question, Reduced, Slab, Variables
from patchimp._methods.shapley.donor_graph import DonorGraph, fresh_cycles
from patchimp._methods.shapley.pairs import (
    MOST_ENUMERATED,
    around_steps,
    feature_orders,
    orders_walked,
    pair_shares,
    shares_of,
)
from patchimp._methods.shapley.sage import sage_terms
from patchimp._methods.study import Study

_VALUES_IN_CACHE = 1 << 15
_VALUES_IN_A_READ = 1 << 22


class Attribution(Question):
    """The cases are the baseline, each unit's shares and, for SAGE, those around its steps."""

    result_kind = "attribution"

    def __init__(self, method: Any, study: Study) -> None:
        # A value depends on all the features, so those that were not chosen walk too, unreported.
        every = study.features | study.other_features
        _check_apart(every)
        super().__init__(method, study, [Unit(name, frozenset(c)) for name, c in every.items()])
        self.names = list(study.features)
        number = {name: at for at, name in enumerate(every)}
        in_turn = np.array([number[name] for name in sorted(every)])
        self.orders = in_turn[feature_orders(len(every), self.draws, method.seed)]
        self.turns = len(orders_walked(self.orders))
        self.labels = study.store.variables["point"].values
        self.ranked_by = method.metric or "attribution"
        scores = any(runner.scale.name == "scores" for runner in self.models)
        self.has_sage = not scores and not np.isnan(self.targets.observed[study.points]).all()
        self._check_metric(scores)
        self._solved: tuple[int, np.ndarray] | None = None

    def _check_metric(self, scores: bool) -> None:
        asked, kind = self.method.metric, self.targets.kind
        if asked and scores:
            raise PatchimpError(
                "transform='scores' gives no probabilities, so there is no loss for SAGE to share "
                "out. Leave out `metric`."
            )
        if asked not in (None, right := "mse" if kind == "continuous" else "brier"):
            raise PatchimpError(f"SAGE for a {kind} target is metric={right!r}, not {asked!r}.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_solved": None}

    @property
    def cases(self) -> int:
        return 1 + len(self.units) * self.draws * (1 + 4 * self.turns * self.has_sage)

    @property
    def predictions(self) -> int:
        units = len(self.units)
        return self.draws * (2 * (units + 1) if units > MOST_ENUMERATED else 2**units - 1)

    def donors(self, rows: np.ndarray) -> Donors:
        return fresh_cycles(rows, self.labels, self.draws, self.method.seed)

    @cached_property
    def family_rows(self) -> list[np.ndarray]:
        return [bound.rows for bound in self.models]

    def settings(self) -> dict[str, object]:
        settings = super().settings()
        del settings["error"]  # which only a map heeds
        return settings

    def pair_shares(self, model: int, pool: Pool, orders: np.ndarray) -> np.ndarray:
        """Return the (draw, unit, row, output) shares of any rows and donors."""
        return pair_shares(self.runners[model], pool, orders)

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        runner = self.runners[model]
        if self.has_sage:
            around = around_steps(runner, pool, self.orders)
            exact = runner.exact_shares(pool.metered(lambda count: pool.tick(0)))
            parts = [shares_of(around) if exact is None else exact, around]
            baseline = around[0, orders_walked(self.orders)[0, 0, 0], 0, 0, 0]
        else:
            parts = [pair_shares(runner, pool, self.orders)]
            baseline = runner.predict(pool, [])[0]
        by_unit = [part.swapaxes(0, 1).reshape(-1, *baseline.shape) for part in parts]
        return np.concatenate([baseline[None], *by_unit])

    def variables(self) -> Variables:
        of_points = ("model", "feature", "point", *self.by_output), self.dtype
        of_draws = "model", "feature", "draw", "point"
        return {
            "attribution": of_points,
            "attribution_se": of_points,
            "mean_prediction": (("model", *self.by_output), float),
            "baseline_prediction": (("model", "point", *self.by_output), self.dtype),
            "absolute_attribution": ((*of_draws, *self.by_output), self.dtype),
        } | ({"sage": ((*of_draws, *self.by_target), self.dtype)} if self.has_sage else {})

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        model, features, read = slab.model, slab.features, slab.read
        graph, baseline = DonorGraph.of(self.donors(self.models[model].rows)), read(slice(0, 1))[0]
        shares = self._shares(read, features)
        values, standard = np.empty((2, shares.shape[1], *baseline.shape))
        absolute = np.empty_like(shares.swapaxes(0, 1))
        for some in even_slices(len(values), max(4, _VALUES_IN_CACHE // baseline.size)):
            by_row = np.ascontiguousarray(shares[:, some].swapaxes(1, 2))
            solved = graph.solve(by_row)
            errors, pseudo_values = graph.errors(by_row, solved)
            values[some], standard[some] = solved.swapaxes(0, 1), errors.swapaxes(0, 1)
            absolute[some] = np.moveaxis(pseudo_values, 2, 0)
        found = {
            "attribution": values,
            "attribution_se": standard,
            "absolute_attribution": absolute,
            "mean_prediction": baseline.mean(axis=0, dtype=float),
            "baseline_prediction": baseline,
        }
        if self.has_sage:
            found["sage"] = self._sage(model, features, read, graph, values)
        return found

    def _shares(self, read: Callable[[slice], np.ndarray], units: slice) -> np.ndarray:
        cases = read(self.cases_of(units))
        return cases.reshape(-1, self.draws, *cases.shape[1:]).swapaxes(0, 1)

    def _around(self, model: int, read: Callable[[slice], np.ndarray], units: slice) -> np.ndarray:
        """Some units' part of `around_steps`, in the space of the loss."""
        first, each = 1 + len(self.units) * self.draws, 4 * self.draws * self.turns
        cases = read(slice(first + units.start * each, first + units.stop * each))
        cases = self._for_loss(model, cases)
        return cases.reshape(-1, self.draws, self.turns, 2, 2, *cases.shape[1:]).swapaxes(0, 1)

    def _for_loss(self, model: int, predicted: np.ndarray) -> np.ndarray:
        """The Brier score needs probabilities; any other output stays as it is."""
        if (scale := self.models[model].scale).name != "logits":
            return predicted
        return scale.to_units(predicted, exclusive=self.targets.kind == "multiclass")

    def _sage(
        self,
        model: int,
        features: slice,
        read: Callable[[slice], np.ndarray],
        graph: DonorGraph,
        values: np.ndarray,
    ) -> np.ndarray:
        runner, kind = self.models[model], self.targets.kind
        if len(values) < len(self.units) or runner.scale.name == "logits":
            values = self._all_values(model, read, graph)
        observed = self.targets.observed[runner.rows]
        if kind == "continuous":
            observed = runner.scale.forward(observed)
        elif kind == "multiclass":
            truth = observed == np.arange(runner.outputs.width)
            observed = np.where(np.isnan(observed), np.nan, truth)
        orders, around = orders_walked(self.orders), self._around(model, read, features)
        predicted = self._for_loss(model, read(slice(0, 1))[0])
        terms = sage_terms(graph, orders, values, features, around, observed, predicted)
        return terms.sum(axis=-1) if kind == "multiclass" else terms

    def _all_values(
        self, model: int, read: Callable[[slice], np.ndarray], graph: DonorGraph
    ) -> np.ndarray:
        """Every unit's values in the space of the loss, which all of a model's slabs need."""
        if (solved := self._solved) is None or solved[0] != model:
            runner, parts = self.models[model], []
            step = _VALUES_IN_A_READ // (self.draws * len(runner.rows) * runner.outputs.width)
            for units in even_slices(len(self.units), step):
                if runner.scale.name == "logits":
                    shares = shares_of(self._around(model, read, units))
                else:
                    shares = self._shares(read, units)
                parts.append(graph.solve(shares.swapaxes(1, 2)).swapaxes(0, 1))
            solved = self._solved = model, np.concatenate(parts)
        return solved[1]

    def finish(self, reduced: Reduced) -> Reduced:
        study = self.study
        parts = [part for runner in self.models for part in runner.inputs.parts]
        values, classes = centre_values(study.store, parts, study.features, study.points)
        attributes = {"classes": json.dumps(classes)}
        return reduced | {"feature_value": xr.Variable(("feature", "point"), values, attributes)}


def _check_apart(features: Features) -> None:
    counts = Counter(channel for own in features.values() for channel in own)
    if shared := {channel for channel, count in counts.items() if count > 1}:
        groups = [name for name, own in features.items() if shared.intersection(own)]
        raise PatchimpError(
            f"The groups {listing(groups)} overlap in {listing(sorted(shared))}, and a prediction "
            "can only be shared out among groups that do not. Put each feature in one group."
        )
