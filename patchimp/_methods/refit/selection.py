"""Which features should be kept, and how well does a model do with just those?"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any

import dask
import numpy as np
import xarray as xr

from patchimp._core.arrays import digest
from patchimp._core.errors import PatchimpError
from patchimp._inputs.pool import Pool
from patchimp._methods.question import Question, Reduced, Slab, Variables
from patchimp._methods.refit.best_size import SizeJudge
from patchimp._methods.refit.elimination import Elimination, path_sizes
from patchimp._methods.refit.recipes import recipes_for
from patchimp._methods.refit.refitter import Refitter
from patchimp._methods.refit.refitting import Refitting, RefittingQuestion
from patchimp._methods.refit.splits import Splits
from patchimp._methods.refit.training import Training, training_set
from patchimp._methods.study import Study


@dataclass(frozen=True, kw_only=True, eq=False)
class Selection(Refitting):
    """Which features should you keep?

    Each fold's model drops its weakest features round by round, seeing only its own ``train``
    rows, and is scored on its held-out rows after every round. The number of features that scores
    best is then selected from all the rows. The result's ``selected_skill`` allows for all of this
    choosing, so it is the skill to report.

    Parameters
    ----------
    fit
        As in `Refit`: by default a scikit-learn estimator is cloned.
    drop
        The share of the remaining features that each round drops. It drops at least one.
    metric
        The metric that ranks the features and chooses their number, as in `Permutation`.
    seed
        The seed of every fit, of the donors and of the resampling behind ``selected_skill``.
    verify
        As in `Refit`.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> table = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 4)), columns=list("abcd"))
    >>> carbon, models = table["a"] + table["b"], []
    >>> for fold in range(3):
    ...     train = table.index % 3 != fold
    ...     neighbours = KNeighborsRegressor().fit(table[train], carbon[train])
    ...     models.append(pi.Model(neighbours, train=train))
    >>> result = pi.importance(models, table, pi.Selection(), target=carbon)
    >>> result["selected"].to_series().to_dict()
    {'a': True, 'b': True, 'c': False, 'd': False}
    """

    drop: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.drop, Real) or not 0 < self.drop < 1:
            raise PatchimpError(
                f"`drop` must be a share between 0 and 1, such as 0.3, not {self.drop!r:.80}."
            )

    def question(self, study: Study) -> Question:
        return _NestedElimination(self, study)

    def _title(self) -> str:
        return f"backward selection, dropping {100 * self.drop:g}% a round"


class _NestedElimination(RefittingQuestion[Selection]):
    """A model's cases are the fits at each size of its path, which are one task.

    One more case, and so a task of its own, runs the *final path* of a family's first model, on all
    the family's rows. Each path adds the last size of each feature to its pool's totals.
    """

    result_kind = "selection"

    def __init__(self, method: Selection, study: Study) -> None:
        """Set up a path on each fold's training rows, and a final one on all a family's rows.

        ``kept_counts`` are the numbers of features kept along a path, round by round. A family's
        judge chooses among them.
        """
        recipes = recipes_for(study, method.fit)
        super().__init__(method, study, recipes)
        self._check_study()
        self.kept_counts = path_sizes(len(self.names), method.drop)
        self.cases_at_once = len(self.kept_counts)
        self.deciding_metric = {metric.name: metric for metric in self.metrics}[self.ranked_by]

        models_of_families = _models_by_family(study)
        final_trainings = {}  # by the first model of each family
        for models in models_of_families:
            first, rows = models[0], self._all_rows(models)
            final_trainings[first] = training_set(study, first, recipes[first], rows)
        self.refitters = [
            Refitter(study, model, recipe, final_trainings.get(model, self.trainings[model]).rows)
            for model, recipe in enumerate(recipes)
        ]

        self.fold_paths: dict[int, Elimination] = {}  # by model
        self.final_paths: dict[int, Elimination] = {}
        self.size_judges: list[SizeJudge] = []  # for each family
        for models in models_of_families:
            splits = Splits(study, models)
            for model in models:
                self.fold_paths[model] = self._path(model, self.trainings[model], splits)
            self.final_paths[models[0]] = self._path(models[0], final_trainings[models[0]], splits)
            self.size_judges.append(
                SizeJudge(study, models, splits, self.metrics, self.deciding_metric, method.seed)
            )

    def _check_study(self) -> None:
        """Refuse a call that leaves nothing to choose, or no honest way to score a choice."""
        if len(self.names) < 2:
            raise PatchimpError(
                "Selection needs at least two features to choose from. Widen `features`, or split "
                "the `groups`."
            )
        for bound, training in zip(self.models, self.trainings, strict=True):
            if np.isin(bound.rows, training.rows).any():
                raise PatchimpError(
                    f"Model {bound.name!r} is scored on some of its training rows, where more "
                    "features always look better. Leave its `rows` out, or name held-out ones."
                )

    def _all_rows(self, models: Sequence[int]) -> np.ndarray:
        """Return the sorted rows that any of some models is fitted or scored on."""
        training_rows = [self.trainings[model].rows for model in models]
        scored_rows = [self.models[model].rows for model in models]
        return np.unique(np.concatenate(training_rows + scored_rows))

    def _path(self, model: int, training: Training, splits: Splits) -> Elimination:
        """Set up a backward elimination on a training set, which ``splits`` cuts into folds."""
        inner_folds = splits.inner_folds(training.rows)
        if not inner_folds:
            raise PatchimpError(
                f"The training rows of model {self.models[model].name!r} cannot be split so that "
                "the target varies on both sides, which ranking the features needs. Give it more "
                "rows, or folds that each hold every class."
            )
        return Elimination(
            refitter=self.refitters[model],
            training=training,
            inner_folds=inner_folds,
            units=self.units,
            kept_counts=self.kept_counts,
            targets=self.targets,
            metric=self.deciding_metric,
            labels=self.study.labels,
            seed=self.method.seed,
        )

    @property
    def cases(self) -> int:
        """One fit for each number of kept features, and one case for the path on all the rows."""
        return len(self.kept_counts) + 1

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Run a fold's path, and predict (case, row, output) at each number of features.

        The case after those stands for the final path, on all of a family's rows. ``last_size`` is,
        for each feature, the smallest number of features among which it was kept.
        """
        case_numbers = range(self.cases)[pool.cases]
        if case_numbers.start == len(self.kept_counts):
            return self._run_final_path(model, pool)[None]

        path = self.fold_paths[model]
        last_size, predictions = np.zeros(len(self.names), int), []
        # A check asks for just one case.
        for kept in islice(path.kept_features(pool), len(case_numbers)):
            last_size[kept] = len(kept)
            predictions.append(path.predict(pool, kept))
            pool.tick(len(pool.rows))
        pool.totals.update({"fold_last_size": last_size})
        return np.stack(predictions)

    def _run_final_path(self, model: int, pool: Pool) -> np.ndarray:
        """Run the path on all of a family's rows, if this model is the one that has it.

        It adds ``last_size`` to the pool's totals: for each feature, the smallest number of
        features among which it was kept. Returns one fit's (row, output), by which to check a
        resumed run.
        """
        predicted = np.zeros((len(pool.rows), self.width))
        if path := self.final_paths.get(model):
            last_size = np.zeros(len(self.names), int)
            for kept in path.kept_features(pool):
                last_size[kept] = len(kept)
            pool.totals.update({"last_size": last_size})
            predicted = path.predict(pool, np.arange(len(self.names)))
        pool.tick(len(pool.rows))
        return predicted

    def sample_of_work(self, model: int, pool: Pool) -> float:
        """Run one round of a path, and return how many such rounds a model's work is worth.

        It has the mean number of features, as a fit's time grows in step with that. One model of
        each family also has a final path, on all the rows.
        """
        path, rounds = self.fold_paths[model], len(self.kept_counts)
        kept = np.arange(round(np.mean(self.kept_counts)))
        path.importances(pool, kept, round_number=0)
        path.predict(pool, kept)
        return rounds * (1.5 if model in self.final_paths else 1)  # a final path has half the fits

    def digests(self) -> dict[str, str | None]:
        """Add a hash of the folds into which each path cuts its training rows."""
        paths = [*self.fold_paths.values(), *self.final_paths.values()]
        folds = [path.labels[fold] for path in paths for fold in path.inner_folds]
        return super().digests() | {
            "the inner folds, which follow the points' places": digest(folds)
        }

    def sizes(self) -> dict[str, int]:
        """Give the number of metrics, and of sizes, which are the numbers of features kept."""
        return {"metric": len(self.metrics), "size": len(self.kept_counts)}

    def coordinates(self) -> dict[str, Any]:
        """Add ``size``: the number of features that are kept after each round."""
        return super().coordinates() | {"size": self.kept_counts}

    def variables(self) -> Variables:
        """Declare the variables. A size is a number of kept features.

        A feature's last size is the smallest at which it is kept, on all the rows or in one fold.
        """
        return {
            "last_size": (("model", "feature"), int),
            "fold_last_size": (("model", "feature"), int),
            "fold_skill": (("metric", "model", "size", *self.by_target), float),
            "size_prediction": (("model", "size", "point", *self.by_output), self.dtype),
        }

    def reduce(self, slab: Slab) -> dict[str, np.ndarray]:
        """Return the smallest number of features at which each is kept, and each size's skill.

        A size is a number of kept features. The pools' totals hold each feature's last one.
        """
        reduced = {}
        for name in ("last_size", "fold_last_size"):  # the total of no final path is one 0
            reduced[name] = np.broadcast_to(slab.total(name), len(self.names))[slab.features]
        if slab.is_first:
            reduced["size_prediction"] = slab.read(slice(0, len(self.kept_counts)))
            reduced["fold_skill"] = self.scorers[slab.model](reduced["size_prediction"])
        return reduced

    def warn(self, reduced: Reduced, notes: Sequence[object]) -> None:
        """Say nothing, as a lack of skill with all the features is a reason to select some."""

    def finish(self, reduced: Reduced) -> Reduced:
        """Add each family's choice of features. If families are named, it is by model."""
        choice_of_model: dict[int, Reduced] = {}
        for judge in self.size_judges:
            choice_of_model |= dict.fromkeys(judge.models, self._choice(judge, reduced))
        choices = [choice_of_model[model] for model in range(len(self.models))]
        if not self.study.families:
            return reduced | choices[0]
        by_model = {
            name: xr.Variable.concat([choice[name] for choice in choices], "model")
            for name in choices[0]
        }
        return reduced | by_model

    def _choice(self, judge: SizeJudge, reduced: Reduced) -> Reduced:
        """Return the variables of one family's choice, which are lazy if the reduced ones are.

        A size is a number of kept features, and a feature's last size is the smallest that keeps
        it.
        """
        predictions = reduced["size_prediction"].data
        skill_shape = len(self.metrics), len(self.kept_counts), len(self.targets.names)
        if dask.is_dask_collection(predictions):
            from dask.array import from_delayed

            choice = dask.delayed(judge.choose)(predictions)
            skill = from_delayed(choice.skill, skill_shape, float)
            size = from_delayed(
                dask.delayed(np.take)(self.kept_counts, choice.size_number), (), int
            )
            selected_skill = from_delayed(choice.selected_skill, skill_shape[::2], float)
        else:
            skill, size_number, selected_skill = judge.choose(predictions)
            size = self.kept_counts[size_number]

        one_target = {} if self.by_target else {"target": 0}
        last_size = reduced["last_size"].isel(model=judge.models[0])
        selected_size = xr.Variable((), size)
        return {
            "selected": last_size <= selected_size,
            "selected_size": selected_size,
            "selected_skill": xr.Variable(("metric", "target"), selected_skill).isel(one_target),
            "skill": xr.Variable(("metric", "size", "target"), skill).isel(one_target),
            "last_size": last_size,
        }


def _models_by_family(study: Study) -> list[list[int]]:
    """Return the numbers of each family's models. If no family is named, all are one."""
    models_of_family: dict[str, list[int]] = {}
    for model, family in enumerate(study.families or [""] * len(study.models)):
        models_of_family.setdefault(family, []).append(model)
    return list(models_of_family.values())
