"""The second pass: how far the swap of two features departs from the sum of their own swaps."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from patchimp._inputs.pool import Pool
from patchimp._methods.interactions.departures import strength, without_rounding
from patchimp._methods.interactions.screening import PassSettings, Screening, leading_features
from patchimp._methods.question import Question, Reduced, Slab, Variables
from patchimp._methods.result import text
from patchimp._methods.study import Study
from patchimp._routes.runner import Runner


class Screened(NamedTuple):
    """What the first pass hands on to the second."""

    total_interactions: xr.Variable  # (model, screened[, output])
    runners: Sequence[Runner]


class PairQuestion(Question[PassSettings]):
    """Its units are all the features, and its result's features are the ``chosen`` among them.

    After the baseline, its cases are the departures of each pair's draws.
    """

    ranked_by = "interaction"
    result_kind = "interactions"

    def __init__(
        self,
        method: PassSettings,
        study: Study,
        chosen: Sequence[int],
        screened: Screened | None = None,
    ) -> None:
        """Ask about every pair of the ``chosen`` units.

        ``screened`` is what the first pass, which finds the features that interact most, handed on.
        It is None until that pass has run. ``chosen`` holds units' numbers.
        """
        super().__init__(method, study)
        self.chosen_units = chosen
        self.first_pass = screened
        self.names = [self.units[unit].name for unit in chosen]
        self.pairs = list(combinations(range(len(chosen)), 2))  # of positions in `chosen`

    def screening(self) -> Question | None:
        """Return the first pass, which finds the features that interact most, unless it has run."""
        if self.first_pass is not None:
            return None
        return Screening(self.method, self.study, self.runners)

    def after_screening(self, result: xr.Dataset) -> Question:
        """Return this question for the features that interacted most in the first pass's result."""
        total_interactions = result["total_interaction"].rename(feature="screened").variable
        chosen = leading_features(result, len(self.chosen_units))
        return PairQuestion(
            self.method, self.study, chosen, Screened(total_interactions, self.runners)
        )

    def runner_for(self, model: int) -> Runner:
        """Try a model, unless the first pass, which screened the features, has its runner."""
        return (
            super().runner_for(model) if self.first_pass is None else self.first_pass.runners[model]
        )

    @property
    def cases(self) -> int:
        return 1 + len(self.pairs) * self.draws

    @property
    def predictions(self) -> int:
        """A row's cases, and the swaps of each chosen feature alone."""
        return self.cases + len(self.chosen_units) * self.draws

    @property
    def cases_of_a_feature(self) -> int:
        return len(self.chosen_units) * self.draws

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Return the (case, row, output) baseline, and the departures of each pair of features."""
        chosen, runner = self.chosen_units, self.runners[model]
        single_swaps = [(unit,) for unit in chosen]
        pair_swaps = [(chosen[first], chosen[second]) for first, second in self.pairs]
        predicted = runner.predict(pool, [*single_swaps, *pair_swaps])
        baseline = predicted[0]
        swapped = predicted[1:].reshape(-1, self.draws, *baseline.shape)
        alone, together = swapped[: len(chosen)], swapped[len(chosen) :]

        cases = [baseline[None]]
        for (first, second), with_both in zip(self.pairs, together, strict=True):
            departures = (with_both - alone[first]) - (alone[second] - baseline)
            cases.append(without_rounding(departures, runner))
        return np.concatenate(cases)

    def sizes(self) -> dict[str, int]:
        return {"partner": len(self.chosen_units)}

    def variables(self) -> Variables:
        pair_dims = ("model", "feature", "partner")
        return {
            "interaction": ((*pair_dims, *self.by_output), float),
            "departure": ((*pair_dims, "draw", "point", *self.by_output), self.dtype),
        }

    def reduce(self, slab: Slab) -> Mapping[str, np.ndarray]:
        """Return the slab's departures and interactions, by feature and partner feature."""
        rows = self.models[slab.model].rows
        slab_features = range(len(self.chosen_units))[slab.features]
        shape = (len(slab_features), len(self.chosen_units), self.draws, len(rows), self.width)
        departures = np.full(shape, np.nan, self.dtype)  # which stays for a feature with itself
        for number, pair in enumerate(self.pairs):  # two positions among the chosen features
            if pair[0] in slab_features or pair[1] in slab_features:
                of_pair = slab.read(self.cases_of(slice(number, number + 1)))  # (draw, row, output)
                for feature, partner in (pair, pair[::-1]):
                    if feature in slab_features:
                        departures[slab_features.index(feature), partner] = of_pair
        interaction = strength(departures, self.targets.weights[rows])
        return {"interaction": interaction, "departure": departures}

    def finish(self, reduced: Reduced) -> Reduced:
        """Add each feature's interaction with all others, from the pass that screened them."""
        assert self.first_pass is not None  # or the features would be only stand-ins
        return reduced | {"total_interaction": self.first_pass.total_interactions}

    def coordinates(self) -> dict[str, Any]:
        return {"partner": text(self.names), "screened": text(unit.name for unit in self.units)}
