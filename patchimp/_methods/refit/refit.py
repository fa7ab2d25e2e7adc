"""Is a feature needed at all?"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.arrays import digest
from patchimp._core.errors import whole_number
from patchimp._inputs.pool import Pool
from patchimp._methods.donors import Donors
from patchimp._methods.method import MOST_DRAWS, Method
from patchimp._methods.question import Question, Slab, Variables
from patchimp._methods.refit.fitting import Clone, OwnFit, takes_weights
from patchimp._methods.refit.training import Training
from patchimp._methods.refit.turns import Turns
from patchimp._methods.skill import SkillLost, check_metric
from patchimp._methods.study import Study
from patchimp._methods.training_means import holding, training_means
from patchimp._models.adapters import adapt
from patchimp._routes.runner import Runner
from patchimp._routes.trial import check_measurable, try_model
from patchimp._routes.validity import check_valid

_LARGEST_SEED = 2**31 - 1 - MOST_DRAWS  # some libraries keep theirs in 32 bits


@dataclass(frozen=True, kw_only=True, eq=False)
class Refit(Method):
    """Could you do without a feature?

    Each model is fitted again on its ``train`` rows, with the feature held at its training mean so
    that the model's shape never changes. The importance is the skill lost against a refit with the
    same seed and nothing held.

    Parameters
    ----------
    fit
        ``fit(arrays, target, seed)`` returns a fitted predictor, given what ``Inputs.arrays``
        gives and the target in the model's space. If it has a parameter ``weights``, it gets
        those of the training rows. By default a scikit-learn estimator is cloned.
    draws
        How many seeds to fit with: ``seed``, ``seed + 1`` and so on.
    metric
        As in `Permutation`.
    seed
        The first seed. It replaces every ``random_state`` of a cloned estimator.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> from sklearn.linear_model import LinearRegression
    >>> table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])
    >>> table["copy of a"] = table["a"]
    >>> carbon, train = table["a"] + table["b"], table.index < 100
    >>> model = pi.Model(LinearRegression().fit(table[train], carbon[train]), train=train)
    >>> result = pi.importance(model, table, pi.Refit(), target=carbon)
    >>> pi.summary(result)["importance"].round().abs().sort_index().to_dict()
    {'a': 0.0, 'b': 1.0, 'copy of a': 0.0}
    """

    fit: Callable[..., Any] | None = field(default=None, kw_only=False)
    draws: int = 1
    metric: str | Callable[..., Any] | None = None
    seed: int = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("seed", self.seed, 0, _LARGEST_SEED)
        check_metric(self.metric)
        if self.fit is not None:
            takes_weights(self.fit)

    def question(self, study: Study) -> Question:
        return _Refits(self, study)


class _Refits(SkillLost):
    """A case is one fit: each seed with nothing held, and then each feature's seeds."""

    cases_at_once = 1

    def __init__(self, method: Refit, study: Study) -> None:
        super().__init__(method, study)
        models = range(len(self.models))
        self.fits: list[Clone | OwnFit] = [
            Clone(runner, model.predictor) if method.fit is None else OwnFit(runner, method.fit)
            for runner, model in zip(self.models, study.declared, strict=True)
        ]
        self.trainings = [Training.of(study, model, self.fits[model]) for model in models]
        self.held = [training_means(study, model) for model in models]
        self.turns = [Turns(fit.shares_threads) for fit in self.fits]
        self.devices = [model.device for model in study.declared]

    @property
    def cases(self) -> int:
        return (1 + len(self.names)) * self.draws

    @property
    def takes_turns(self) -> bool:
        return not any(fit.may_share_threads for fit in self.fits)

    def cases_of(self, features: slice) -> slice:
        return slice((1 + features.start) * self.draws, (1 + features.stop) * self.draws)

    def baseline_cases(self) -> slice:
        return slice(0, self.draws)

    def runner_for(self, model: int) -> Runner:
        return try_model(self.models[model], self.units, predictions=0)

    def first_case(self, result: xr.Dataset) -> xr.DataArray:
        return result["draw_baseline_prediction"].isel(draw=0)

    def donors(self, rows: np.ndarray) -> Donors:
        return Donors.none(rows)

    def other_rows(self, model: int) -> np.ndarray:
        return self.trainings[model].other_rows

    def digests(self) -> dict[str, str | None]:
        return {
            f"the training rows of model {bound.name!r}": digest(
                [training.places, pd.factorize(training.target.ravel())[0], training.weights]
            )
            for bound, training in zip(self.models, self.trainings, strict=True)
        }

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        cases = range(self.cases)[pool.cases]
        return np.stack([self._refit(model, pool, *divmod(case, self.draws)) for case in cases])

    def _refit(self, model: int, pool: Pool, feature: int, draw: int) -> np.ndarray:
        """The predictions of one fit. Features count from 1, as 0 holds none."""
        runner, seed = self.models[model], self.method.seed + draw
        name = f"{runner.name} without {self.names[feature - 1]}" if feature else runner.name

        def fitted() -> tuple[Any, Callable[[], np.ndarray]]:
            pool.tick(0)  # the run may have been stopped while this waited for its turn
            values = self._holding(model, pool.values, feature)
            training = self.trainings[model]
            arrays = training.arrays(replace(pool, values=values))
            with runner.thread_settings():
                predictor = self.fits[model](name, arrays, training.target, training.weights, seed)
            scored = replace(pool, values={n: own[: len(pool.rows)] for n, own in values.items()})
            return predictor, partial(self._predicted, model, name, predictor, feature, scored)

        predicted = self.turns[model].run(fitted, seed)
        pool.tick(len(predicted))
        return predicted

    def _holding(self, model: int, values: Mapping[str, Any], feature: int) -> Mapping[str, Any]:
        """Rows of the store, with one feature's channels at their held values."""
        channels = self.units[feature - 1].channels if feature else frozenset()
        return holding(values, self.models[model].inputs, channels, self.held[model])

    def _predicted(
        self, model: int, name: str, predictor: Any, feature: int, pool: Pool
    ) -> np.ndarray:
        """By the model's runner with a new predictor, which must pass the same checks."""
        runner = self.models[model]
        adapter = adapt(predictor, self.devices[model], runner.adapter.predict_kwargs)
        inputs, outputs = runner.inputs, replace(runner.outputs, model=name)
        if inputs.names:
            adapter.name_inputs(inputs.names)
        if inputs.layout == "table" and not adapter.takes_frames:
            inputs = replace(inputs, as_matrix=True)
        codes = None if outputs.picker else adapter.classes()
        if len(self.targets.names) == 1 and codes is not None:
            labels = self.trainings[model].label_of
            if set(codes) <= set(labels):
                outputs = replace(outputs, own_classes=[labels[code] for code in codes])
        sample = replace(runner.sample, values=self._holding(model, runner.sample.values, feature))
        refitted = replace(
            runner,
            name=name,
            adapter=adapter,
            turns=nullcontext(),
            inputs=inputs,
            outputs=outputs,
            sample=sample,
        )
        check_measurable(refitted)
        predicted = refitted.predict_unswapped(pool)
        check_valid(outputs, predicted[None], pool.labels)
        return predicted

    def variables(self) -> Variables:
        return super().variables() | {
            "draw_baseline": (("metric", "model", "draw", *self.by_target), float),
            "draw_baseline_prediction": (("model", "draw", "point", *self.by_output), self.dtype),
        }

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        reduced = super().reduce(slab)
        if slab.is_first:
            baselines = slab.read(self.baseline_cases())
            reduced["draw_baseline"] = self.scorers[slab.model](baselines)
            reduced["draw_baseline_prediction"] = baselines
        return reduced
