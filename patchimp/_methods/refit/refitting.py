"""What the methods that fit models again have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pandas as pd

from patchimp._core.arrays import digest
from patchimp._core.errors import PatchimpError, whole_number
from patchimp._methods.donors import Donors
from patchimp._methods.method import MOST_DRAWS, Method
from patchimp._methods.refit.recipes import FitFunction, Recipe, takes_weights
from patchimp._methods.refit.refitter import Refitter
from patchimp._methods.refit.training import declared_training_rows, training_set
from patchimp._methods.skill import MetricChoice, SkillLost, check_metric
from patchimp._methods.study import Study
from patchimp._routes.runner import Runner
from patchimp._routes.trial import try_model

# Some libraries keep a seed in 32 bits, and later draws add to it.
_LARGEST_SEED = 2**31 - 1 - MOST_DRAWS


@dataclass(frozen=True, kw_only=True, eq=False)
class Refitting(Method):
    """The settings that `Refit` and `Selection` share."""

    fit: FitFunction | None = field(default=None, kw_only=False)
    metric: MetricChoice = None
    seed: int = 42
    verify: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("seed", whole_number("seed", self.seed, 0, _LARGEST_SEED))
        check_metric(self.metric)
        self._check_flag("verify")
        if self.fit is not None:
            takes_weights(self.fit)

    def _check_flag(self, name: str) -> None:
        flag = getattr(self, name)
        if not isinstance(flag, bool | np.bool_):
            raise PatchimpError(f"`{name}` must be True or False, not {flag!r:.80}.")


RefittingMethod = TypeVar("RefittingMethod", bound=Refitting)


class RefittingQuestion(SkillLost[RefittingMethod]):
    """A question whose cases are the predictions of new fits. Case 0 holds nothing."""

    refitters: Sequence[Refitter]  # for each model; a subclass makes them

    def __init__(self, method: RefittingMethod, study: Study, recipes: Sequence[Recipe]) -> None:
        """Make each model's training set. ``verify`` says whether resuming checks kept fits."""
        super().__init__(method, study)
        self.checks_kept_work = method.verify
        self.trainings = [
            training_set(study, model, recipe, declared_training_rows(study, model))
            for model, recipe in enumerate(recipes)
        ]

    @property
    def takes_turns(self) -> bool:
        """Whether any model's fits must run one at a time in a process."""
        return not all(refitter.recipe.shares_threads for refitter in self.refitters)

    def runner_for(self, model: int) -> Runner:
        """Try a model, with no shortcut, as only its new fits will predict."""
        return try_model(self.models[model], self.units, predictions=0)

    def donors(self, rows: np.ndarray) -> Donors:
        return Donors.none(rows)

    def other_rows(self, model: int) -> np.ndarray:
        """Return a model's training rows that it is not scored on, as its pools need them too."""
        return self.refitters[model].other_rows

    def describe_change(self, model: int) -> str:
        return (
            "the predictions of a fit that was repeated as a check. If you changed nothing, and "
            f"your fits just never repeat exactly, give {type(self.method).__name__} verify=False "
            "to use the kept work unchecked"
        )

    def digests(self) -> dict[str, str | None]:
        """Hash each model's training rows, with their target and weights."""
        digests = {}
        for bound, training in zip(self.models, self.trainings, strict=True):
            target_codes, _ = pd.factorize(training.target.ravel())  # as text has no digest
            labels = self.study.labels[training.rows]
            description = f"the training rows of model {bound.name!r}"
            digests[description] = digest([labels, target_codes, training.weights])
        return digests

    def settings(self) -> dict[str, object]:
        settings = super().settings()
        del settings["verify"]  # which changes no number, and may be passed to resume a run
        return settings
