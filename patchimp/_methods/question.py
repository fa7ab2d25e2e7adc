"""What passes between a method and the engine: a study in, and a question back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Features, Unit
from patchimp._methods.donors import Donors, draw_donors
from patchimp._models.model import Model
from patchimp._models.observed import Targets
from patchimp._routes.runner import Runner

# Gives some cases of one model as (case, row, output), for all of its scored rows in order.
Read: TypeAlias = Callable[[slice], np.ndarray]
Total: TypeAlias = Callable[[str], Any]  # gives one of `Pool.totals`, over all of a model's rows
Variables: TypeAlias = dict[str, tuple[tuple[str, ...], Any]]  # dimensions and dtype, by name
Reduced: TypeAlias = dict[str, xr.Variable]  # their values for all models and features


@dataclass(frozen=True)
class Study:
    """A checked call: its data, its features, and its models, which have not been called yet."""

    store: xr.Dataset
    arrays: Mapping[str, Any]  # the store's variables that the models read
    targets: Targets  # all missing, where the method needs none and none was given
    features: Features
    models: Sequence[Model]
    runners: Sequence[Runner]  # for each model
    points: np.ndarray  # the positions in the store that any model is scored on, sorted
    n_in_sample: Sequence[int]  # for each model
    other_features: Features = field(default_factory=dict)  # those that `features=` left out

    @property
    def families(self) -> list[str]:
        """The family of each model, if any has one. A model that has none is its own."""
        pairs = zip(self.models, self.runners, strict=True)
        own = [str(model.family or runner.name) for model, runner in pairs]
        return own if any(model.family is not None for model in self.models) else []

    @property
    def ensemble_weights(self) -> list[float] | None:
        """The weight of each model, if any has one."""
        weights = [float(model.ensemble_weight) for model in self.models]
        return None if set(weights) == {1} else weights


class Question:
    """A method put to one study. The defaults swap each feature with each donor.

    The engine has it `predict` some cases for each pool of rows, then `reduce` all the rows' cases
    to variables, a model and a slab of features at a time, and last `finish` them. The first two
    run on workers, which get all of it but the `study`.
    """

    ranked_by: str  # what a summary shows unless told otherwise
    result_kind = "plain"  # the name of the kind in `_report` that ranks and draws its result
    cases_at_once: int | None = None  # set it to have tasks share out the cases, and not the rows
    allows_helpers = True  # whether other processes may take tasks, unasked

    def __init__(self, method: Any, study: Study, units: Sequence[Unit] | None = None) -> None:
        self.method, self.study = method, study
        self.runners, self.targets = study.runners, study.targets
        self.units = units or [Unit(name, frozenset(own)) for name, own in study.features.items()]
        self.names = [unit.name for unit in self.units]  # the result's `feature` coordinate
        self.draws: int = getattr(method, "draws", 1)
        # The last dimension, if any, of a variable by target and of one by output.
        self.by_target = ("target",) * (len(self.targets.names) > 1)
        self.by_output = ("label",) if self.targets.kind == "multiclass" else self.by_target

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"study": None}

    def prepare(self, accelerate: bool | str) -> None:
        """Once every option has been checked and the models tried: choose their routes."""
        for runner in self.runners:
            asked = len(runner.rows) * self.predictions * bool(accelerate)
            runner.prepare(self.units, np.inf if accelerate == "always" else asked)

    @property
    def dtype(self) -> np.dtype:
        """Of the models' predictions, once they have been tried."""
        return np.result_type(*(runner.reference for runner in self.runners))

    @property
    def cases(self) -> int:
        """How many (output,) values `predict` gives for a row."""
        return 1 + len(self.names) * self.draws

    @property
    def predictions(self) -> int:
        """How many predictions that takes."""
        return self.cases

    @property
    def shares_threads(self) -> bool:
        """Whether the tasks of one process can work at once, or must take turns."""
        return any(runner.adapter.thread_safe for runner in self.runners)

    def cases_of(self, features: slice) -> slice:
        """Where a slab's cases are, if the baseline comes first and each feature's draws follow."""
        return slice(1 + features.start * self.draws, 1 + features.stop * self.draws)

    def donors(self, rows: np.ndarray) -> Donors:
        """Who donates to these rows of the store. Models with the same rows share them."""
        within = getattr(self.method, "within", None)
        return draw_donors(self.study.store, rows, self.draws, self.method.seed, within)

    def other_rows(self, model: int) -> np.ndarray:
        """Further rows of the store that `predict` needs. They come last in each pool."""
        return np.empty(0, np.intp)

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """The pool's cases, as (case, row, output). They are kept in the model's own dtype."""
        return self.runners[model].predict(pool)

    def sizes(self) -> dict[str, int]:
        """Of any dimensions besides model, feature, draw, point, target and label."""
        return {}

    def variables(self) -> Variables:
        """What `reduce` returns. Each has the dimension ``model``."""
        raise NotImplementedError

    def reduce(
        self, model: int, features: slice, read: Read, total: Total
    ) -> Mapping[str, np.ndarray]:
        """Each variable's values for one model and slab, with ``point`` over the model's rows.

        Those with no ``feature`` dimension are taken from the first slab.
        """
        raise NotImplementedError

    def finish(self, reduced: Reduced) -> Reduced:
        """The result's variables. They may be lazy, and lack those by both feature and point."""
        return reduced

    def coordinates(self) -> dict[str, Any]:
        """Any besides those that every result has."""
        return {}

    def recipes(self) -> dict[str, Any]:
        """Any other values or code that must be the same for a run to resume, by their words."""
        return {}

    def settings(self) -> dict[str, Any]:
        """What was asked for, as plain values."""
        channels = {unit.name: sorted(unit.channels) for unit in self.units}
        asked: dict[str, Any] = {
            "target": self.targets.names,
            "features": self.names,
            "channels": channels,
        }
        families = {"families": self.study.families} if self.study.families else {}
        if weights := self.study.ensemble_weights:
            asked["ensemble_weight"] = weights
        return self.method.settings() | asked | families
