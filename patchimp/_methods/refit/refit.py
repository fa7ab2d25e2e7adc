"""Is a feature needed at all, and what does it tell by itself?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError, warn
from patchimp._inputs.pool import Pool
from patchimp._methods.question import Question, Reduced, Slab, Variables
from patchimp._methods.refit.recipes import Clone, Recipe, recipes_for
from patchimp._methods.refit.refitter import Refitter
from patchimp._methods.refit.refitting import Refitting, RefittingQuestion
from patchimp._methods.study import Study

_DRAWS_WITH_CHANCE = 3
# A clone is of another model if, on enough rows, its error is this many times the model's own.
_ERROR_RATIO_OF_ANOTHER_MODEL = {"rmse_transform": 1.3, "rmse": 1.3, "brier": 1.3**2}
_ROWS_TO_COMPARE_FITS = 30
_ROUNDING_SHARE = 1e-4  # of the target's range; two perfect fits may differ by as much
_SMALLEST_SHARE = 1e-12  # of a class, so that its logit is finite


@dataclass(frozen=True, kw_only=True, eq=False)
class Refit(Refitting):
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
        How many seeds to fit with: ``seed``, ``seed + 1`` and so on. The default is three, or one
        for an estimator that is known to hold no chance, such as a linear regression.
    only
        Hold every feature but one instead. Its importance is then the skill gained over a fit
        with all of them held.
    metric
        As in `Permutation`.
    seed
        The first seed. It replaces every seed of a cloned estimator.
    verify
        Before work that was kept at ``out`` is used, one fit of each model is repeated, and must
        give the same predictions. Pass False to vouch for fits that never repeat exactly.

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

    draws: int | None = None
    only: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_flag("only")

    def question(self, study: Study) -> Question:
        """Return the question. By default it has one draw, or several if a fit has chance in it."""
        recipes = recipes_for(study, self.fit)
        holds_chance = any(recipe.holds_chance for recipe in recipes)
        method = replace(self, draws=self.draws or (_DRAWS_WITH_CHANCE if holds_chance else 1))
        question_type = _EachFeatureAlone if self.only else _WithoutEachFeature
        return question_type(method, study, recipes)

    def _title(self) -> str:
        return "refit with only each feature" if self.only else "refit"


class _Refits(RefittingQuestion[Refit]):
    """A case is one fit. The baseline and each feature have one for each draw."""

    cases_at_once = 1

    def __init__(self, method: Refit, study: Study, recipes: Sequence[Recipe]) -> None:
        """Make each model's refitter, and list the channels that a fit may hold."""
        super().__init__(method, study, recipes)
        if method.only:  # which also holds the features that are not measured
            study = replace(study, features=study.features | study.other_features)
        self.all_channels = frozenset().union(*study.features.values())
        self.refitters = [
            Refitter(study, model, recipe, self.trainings[model].rows)
            for model, recipe in enumerate(recipes)
        ]

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Fit again for each of the pool's cases, and return (case, row, output) predictions."""
        predictions = []
        for case in range(self.cases)[pool.cases]:
            predictions.append(self._predict_case(model, pool, case))
            pool.tick(len(pool.rows))
        return np.stack(predictions)

    def _predict_case(self, model: int, pool: Pool, case: int) -> np.ndarray:
        """Make one case's fit, and return its (row, output) predictions."""
        raise NotImplementedError

    def _fit_and_predict(
        self, model: int, pool: Pool, held: frozenset[str], draw: int, name_suffix: str = ""
    ) -> np.ndarray:
        """Fit with some channels ``held`` and a draw's seed, and return (row, output) predictions.

        ``name_suffix`` follows the model's name in any error. ``held`` holds channels' names.
        """
        name = f"{self.models[model].name} {name_suffix}".strip()
        seed = self.method.seed + draw
        with self.refitters[model].fitted(pool, self.trainings[model], held, seed, name) as fit:
            return fit.predict_scored_rows()

    def variables(self) -> Variables:
        return super().variables() | {
            "draw_baseline": (("metric", "model", "draw", *self.by_target), float),
            "draw_baseline_prediction": (("model", "draw", "point", *self.by_output), self.dtype),
        }

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        """Add the predictions and skill of the baseline's own fit in each draw."""
        reduced = super().reduce(slab)
        if slab.is_first:
            baselines = slab.read(self.baseline_cases())
            reduced["draw_baseline"] = self.scorers[slab.model](baselines)
            reduced["draw_baseline_prediction"] = baselines
        return reduced


class _WorseClone(NamedTuple):
    """A note that a model's clone, with nothing held, has a far larger error than the model."""

    model: int
    metric: str
    own_error: float
    clone_error: float


class _WithoutEachFeature(_Refits):
    """The baseline holds nothing, and a feature's fits hold that feature."""

    @property
    def cases(self) -> int:
        """One fit in each draw, for the baseline and for each feature."""
        return (1 + len(self.names)) * self.draws

    def baseline_cases(self) -> slice:
        return slice(0, self.draws)

    def cases_of(self, features: slice) -> slice:
        """Return where some features' cases are. They follow the baseline's, one for each draw."""
        return slice((1 + features.start) * self.draws, (1 + features.stop) * self.draws)

    def _predict_case(self, model: int, pool: Pool, case: int) -> np.ndarray:
        """Fit with one feature held or, in the first cases, with none. Return (row, output)."""
        if case < self.draws:
            return self._fit_and_predict(model, pool, frozenset(), draw=case)
        feature, draw = divmod(case - self.draws, self.draws)
        unit = self.units[feature]
        return self._fit_and_predict(model, pool, unit.channels, draw, f"without {unit.name}")

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Fit the pool's cases. With the first, also score the user's own fit, for `warn`."""
        is_clone = isinstance(self.refitters[model].recipe, Clone)
        if is_clone and 0 in range(self.cases)[pool.cases]:
            predictions = self.models[model].predict_unswapped(pool)[np.argsort(pool.rows)]
            own_skill = self.scorers[model](predictions)  # (metric, target)
            pool.totals.update({"own_skill": own_skill})
        return super().predict(model, pool)

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        """Also note a clone that, with nothing held, always does far worse than the user's fit."""
        reduced = super().reduce(slab)
        is_clone = isinstance(self.refitters[slab.model].recipe, Clone)
        has_enough_rows = len(self.models[slab.model].rows) >= _ROWS_TO_COMPARE_FITS
        if slab.is_first and is_clone and has_enough_rows:
            self._note_worse_clone(slab, reduced["draw_baseline"])
        return reduced

    def _note_worse_clone(self, slab: Slab, clone_skill: np.ndarray) -> None:
        """Note a clone whose (metric, draw, target) error is always far above the model's own."""
        metric_names = [metric.name for metric in self.metrics]
        error_names = [name for name in _ERROR_RATIO_OF_ANOTHER_MODEL if name in metric_names]
        if not error_names:
            return
        name = error_names[0]
        metric = metric_names.index(name)
        own_errors = slab.total("own_skill")[metric]  # (target,)
        clone_errors = clone_skill[metric].min(axis=0)
        rounding = _ROUNDING_SHARE * np.ptp(self.observed_range, axis=0)
        is_worse = clone_errors > _ERROR_RATIO_OF_ANOTHER_MODEL[name] * own_errors + rounding
        if is_worse.any():
            target = is_worse.argmax()
            slab.notes.append(
                _WorseClone(slab.model, name, own_errors[target], clone_errors[target])
            )

    def warn(self, reduced: Reduced, notes: Sequence[object]) -> None:
        """Warn first of clones that are of another model, which explains any lack of skill."""
        for note in notes:
            if isinstance(note, _WorseClone):
                warn(
                    f"A clone of model {self.models[note.model].name!r} does far worse than the "
                    f"model itself ({note.metric} {note.clone_error:.3g}, against "
                    f"{note.own_error:.3g}), so the refits are of another model. Check that "
                    "`train` names the rows that it was fitted on. If you fitted it with options "
                    "such as sample_weight, pass Refit(fit) with a function that does the same."
                )
        super().warn(reduced, notes)

    def first_case(self, result: xr.Dataset) -> xr.DataArray:
        """Find case 0 in a finished result: the first draw's fit with nothing held."""
        return result["draw_baseline_prediction"].isel(draw=0)


class _EachFeatureAlone(_Refits):
    """The baseline holds everything, and a feature's fits hold everything else.

    Such a baseline says nothing of the model, and a resumed run is checked by its earliest kept
    case. So a fit with nothing held comes first, then the features' fits, and last the baseline's.
    """

    @property
    def cases(self) -> int:
        """How many fits there are. Those of the baseline come last."""
        return self.baseline_cases().stop

    def baseline_cases(self) -> slice:
        """Return where the fits with everything held are: after one full fit and the features'."""
        first = 1 + len(self.names) * self.draws
        return slice(first, first + self.draws)

    def _predict_case(self, model: int, pool: Pool, case: int) -> np.ndarray:
        """Make one case's fit, and return its (row, output) predictions.

        Case 0 holds nothing. Then come the fits that hold all but one feature, and last those that
        hold everything.
        """
        if case == 0:
            return self._fit_and_predict(model, pool, frozenset(), draw=0)
        feature, draw = divmod(case - 1, self.draws)
        if case >= self.baseline_cases().start:
            return self._predict_from_nothing(model, pool, draw)
        unit = self.units[feature]
        held = self.all_channels - unit.channels
        if held.issuperset(self.models[model].inputs.feature_of):  # it does not get this feature
            return self._predict_from_nothing(model, pool, draw)
        return self._fit_and_predict(model, pool, held, draw, f"with only {unit.name}")

    def _predict_from_nothing(self, model: int, pool: Pool, draw: int) -> np.ndarray:
        """Return the (row, output) predictions of a fit with every feature held."""
        try:
            return self._fit_and_predict(model, pool, self.all_channels, draw)
        except PatchimpError:
            # CatBoost and others refuse such data. Any other fault also stops the other fits.
            return np.tile(self._mean_output(model), (len(pool.rows), 1))

    def _mean_output(self, model: int) -> np.ndarray:
        """Return what a model can learn from no feature: its training rows' (output,) mean."""
        from scipy.special import logit

        training, scale = self.trainings[model], self.models[model].scale
        observed_as_outputs = self.targets.observed[training.rows]  # (row, target)
        if self.targets.kind == "continuous":
            observed_as_outputs = scale.forward(observed_as_outputs)
        elif self.targets.kind == "multiclass":
            observed_as_outputs = (observed_as_outputs == np.arange(self.width)).astype(float)
        known_outputs = np.ma.masked_invalid(observed_as_outputs)
        mean = np.ma.filled(np.ma.average(known_outputs, axis=0, weights=training.weights), 0)
        if scale.name != "logits":
            return mean
        class_probabilities = np.clip(mean, _SMALLEST_SHARE, 1 - _SMALLEST_SHARE)
        return (
            np.log(class_probabilities)
            if self.targets.kind == "multiclass"
            else logit(class_probabilities)
        )

    def variables(self) -> Variables:
        return super().variables() | {
            "full_skill": (("metric", "model", *self.by_target), float),
            "full_prediction": (("model", "point", *self.by_output), self.dtype),
        }

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        """Give importance as the skill gained, and add the fit with nothing held (case 0)."""
        reduced = super().reduce(slab)
        reduced["importance"] = 0.0 - reduced["importance"]  # a gain, in which no 0 prints as -0
        if slab.is_first:
            [reduced["full_prediction"]] = slab.read(slice(0, 1))
            reduced["full_skill"] = self.scorers[slab.model](reduced["full_prediction"])
        return reduced

    def warn(self, reduced: Reduced, notes: Sequence[object]) -> None:
        """Judge the fit with nothing held, as the baseline is meant to have no skill."""
        full = {
            "baseline": reduced["full_skill"],
            "baseline_prediction": reduced["full_prediction"],
        }
        super().warn(reduced | full, notes)

    def coordinates(self) -> dict[str, Any]:
        """Mark the result's importance as skill gained, and not skill lost."""
        return super().coordinates() | {"is_gain": np.int8(1)}

    def first_case(self, result: xr.Dataset) -> xr.DataArray:
        """Find case 0 in a finished result: the fit with nothing held."""
        return result["full_prediction"]
