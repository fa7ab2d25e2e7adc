"""What passes between a method and the engine: a study in, and a question back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np
import xarray as xr

from patchimp._core.threads import one_thread
from patchimp._inputs.pool import Pool
from patchimp._inputs.units import Unit
from patchimp._methods.donors import Donors, draw_donors
from patchimp._methods.study import Study
from patchimp._routes.runner import Runner
from patchimp._routes.trial import try_model

Variables: TypeAlias = dict[str, tuple[tuple[str, ...], Any]]  # dimensions and dtype, by name
Reduced: TypeAlias = dict[str, xr.Variable]  # their values for all models and features


class Settings(Protocol):
    """What a question needs of the `Method` that asks it."""

    def settings(self) -> dict[str, object]:
        """Return the method's name and arguments as plain values."""
        ...

    def describe(self, ranked_by: str | None) -> str:
        """Describe the method in one line, with the metric that ranks the features if given."""
        ...


MethodType = TypeVar("MethodType", bound=Settings)


@dataclass(frozen=True)
class Slab:
    """Some features of one model, whose cases one task reduces to their part of the result."""

    model: int
    features: slice
    # Gives some of the model's cases as (case, row, output), for all its predicted rows in order.
    read: Callable[[slice], np.ndarray]
    # Gives one of `Pool.totals`, summed over all the model's pools.
    total: Callable[[str], Any]
    # Small findings that are no part of the result. What is appended reaches `Question.warn`.
    notes: list[object] = field(default_factory=list)

    @property
    def is_first(self) -> bool:
        """Whether it is the slab that gives the model's variables that have no features."""
        return self.features.start == 0


class Question(Generic[MethodType]):
    """A method put to one study. The defaults swap each feature with each donor.

    The engine has it `predict` some cases for each pool of rows, then `reduce` all the rows' cases
    to variables, a slab at a time, and last `finish` them. The first two run on workers, which get
    all of it but the `study`. Models are known by their number.

    Case 0 is a model's baseline: its prediction for the row as it is.
    """

    ranked_by: str  # what a summary shows unless told otherwise
    result_kind = "plain"  # the name of the kind in `_report` that ranks and draws its result
    cases_at_once: int | None = None  # set it to have tasks share out the cases, and not the rows
    wants_exact = False  # True if reading a model's trees improves the answer, not just the speed
    compact_variables: tuple[str, ...] = ()  # large ones, kept in memory without other folds' NaN
    has_sparse_cases = False  # True if most cases are 0, so that memory is saved by packing them
    checks_kept_work = True  # False if the user vouches for work that cannot be repeated exactly

    def __init__(
        self, method: MethodType, study: Study, units: Sequence[Unit] | None = None
    ) -> None:
        """Set up the question. Without ``units``, each feature of the study is one."""
        self.method = method
        self.study = study
        self.models = study.models
        self.targets = study.targets
        if units is None:
            units = [Unit(name, frozenset(channels)) for name, channels in study.features.items()]
        self.units = units
        self.names = [unit.name for unit in units]  # the result's `feature` coordinate
        self.draws: int = getattr(method, "draws", 1)
        self.width = self.models[0].outputs.width  # how many outputs a model gives for a row
        # The last dimension, if any, of a variable by target and of one by output.
        self.by_target: tuple[str, ...] = ("target",) if len(self.targets.names) > 1 else ()
        self.by_output = ("label",) if self.targets.kind == "multiclass" else self.by_target

    def __getstate__(self) -> dict[str, object]:
        """Leave the study, which holds the store, out of what is sent to workers."""
        return self.__dict__ | {"study": None}

    def screening(self) -> "Question | None":
        """Return a small question that must be answered first, in memory, if there is one."""
        return None

    def after_screening(self, result: xr.Dataset) -> "Question":
        """Return the question to put in this one's place, given the result of its `screening`."""
        raise NotImplementedError

    @cached_property
    def runners(self) -> list[Runner]:
        """The runner of each model. Models are tried on first use, once all else is checked."""
        with one_thread():  # as the run will call them
            return [self.runner_for(model) for model in range(len(self.models))]

    def runner_for(self, model: int) -> Runner:
        """Try a model, and choose its route.

        The more predictions a model is to make, the more set-up a shortcut may take.
        ``wants_exact`` asks for its trees to be read in any case.
        """
        if self.study.accelerate == "always":
            prediction_count = np.inf
        elif self.study.accelerate:
            prediction_count = len(self.predicted_rows(model)) * self.predictions
        else:
            prediction_count = 0
        return try_model(self.models[model], self.units, prediction_count, self.wants_exact)

    def route_name(self, model: int) -> str:
        return self.runners[model].route_name

    @property
    def dtype(self) -> np.dtype:
        """The dtype that holds the predictions of every model."""
        return np.result_type(*(runner.sample_predictions for runner in self.runners))

    @property
    def cases(self) -> int:
        """How many (output,) values `predict` gives for a row."""
        return 1 + len(self.names) * self.draws

    @property
    def predictions(self) -> int:
        """How many predictions the cases of one row take."""
        return self.cases

    @property
    def cases_of_a_feature(self) -> int:
        """How many of a row's cases `reduce` holds for each feature."""
        return self.draws

    @property
    def takes_turns(self) -> bool:
        """Whether `predict` runs code that threads may not share, such as the user's function."""
        return any(runner.takes_turns for runner in self.runners)

    def cases_of(self, features: slice) -> slice:
        """Return where some features' cases are, if each one's draws follow the baseline."""
        return slice(1 + features.start * self.draws, 1 + features.stop * self.draws)

    @cached_property
    def family_rows(self) -> list[np.ndarray]:
        """For each model, the sorted rows that its family is scored on. They are its donors."""
        return self.study.rows_of_families()

    def predicted_rows(self, model: int) -> np.ndarray:
        """Return the sorted rows that `predict` gets for a model; by default those that it scores.

        They may be any of its family's rows, as long as they include its own.
        """
        return self.models[model].rows

    def donors(self, rows: np.ndarray) -> Donors:
        """Choose who donates to these rows of the store, which are all of one family's."""
        seed = getattr(self.method, "seed", 0)
        within = getattr(self.method, "within", None)
        return draw_donors(self.study.store, rows, self.draws, seed, within)

    def other_rows(self, model: int) -> np.ndarray:
        """Return further rows of the store that `predict` needs. They come last in each pool."""
        return np.empty(0, np.intp)

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Return the pool's cases as (case, row, output). They are kept in the model's dtype."""
        return self.runners[model].predict(pool)

    def sample_of_work(self, model: int, pool: Pool) -> float:
        """Do some of a model's work, for `estimate` to time. Return the whole as a multiple of it.

        It is called only if tasks share out the cases, with the pool that each of them would get.
        """
        self.predict(model, replace(pool, cases=slice(0, 1)))
        return self.cases

    def sizes(self) -> dict[str, int]:
        """Return the size of any dimension besides model, feature, draw, point, target, label."""
        return {}

    def variables(self) -> Variables:
        """Declare what `reduce` returns. Each variable has the dimension ``model``.

        The engine adds ``baseline_prediction`` from case 0, unless it is declared here.
        """
        raise NotImplementedError

    def reduce(self, slab: Slab) -> Mapping[str, np.ndarray]:
        """Return each variable's values for one slab, with ``point`` over the model's scored rows.

        Those with no ``feature`` dimension are taken from the model's first slab. They lack the
        ``model`` axis.
        """
        raise NotImplementedError

    def warn(self, reduced: Reduced, notes: Sequence[object]) -> None:
        """Warn of anything that makes the result misleading. A lazy run does not call it.

        ``notes`` is all that `reduce` appended to its slabs' notes.
        """

    def finish(self, reduced: Reduced) -> Reduced:
        """Return the result's variables, given those that the slabs were reduced to.

        Those may be lazy, and with ``out`` they lack the ones that are by both feature and point.
        """
        return reduced

    def coordinates(self) -> dict[str, Any]:
        """Return any coordinates besides those that every result has, as xarray takes them."""
        return {}

    def first_case(self, result: xr.Dataset) -> xr.DataArray:
        """Find case 0 in a finished result, as (model, point, ...), so that it can be checked."""
        return result["baseline_prediction"]

    def describe_change(self, model: int) -> str:
        """Name what has changed, when a model does not repeat the work that was kept."""
        return f"the predictions of model {self.models[model].name!r}"

    def digests(self) -> dict[str, str | None]:
        """Return a hash of any other data that decide the cases, by the words that name them.

        A run is resumed only if they are the same.
        """
        return {}

    def settings(self) -> dict[str, object]:
        """Return what was asked for, as plain values."""
        settings = self.method.settings()
        settings["target"] = self.targets.names
        settings["features"] = self.names
        settings["channels"] = {unit.name: sorted(unit.channels) for unit in self.units}
        if self.study.ensemble_weights:
            settings["ensemble_weight"] = self.study.ensemble_weights
        if self.study.families:
            settings["families"] = self.study.families
        return settings
