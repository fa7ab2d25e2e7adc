"""A call that has been checked, as a method sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import xarray as xr

from patchimp._inputs.pool import StoreArrays
from patchimp._inputs.units import Features
from patchimp._models.model import Model
from patchimp._models.observed import Targets
from patchimp._routes.bound_model import BoundModel

Accelerate: TypeAlias = bool | Literal["always"]


@dataclass(frozen=True)
class Study:
    """A call's data, its features, and its models, which have not been tried yet."""

    store: xr.Dataset
    arrays: StoreArrays  # the store's variables that the models read
    targets: Targets  # all missing, where the method needs none and none was given
    features: Features  # those to measure
    other_features: Features  # those that `features=` left out
    declared: Sequence[Model]  # each model as the user gave it
    models: Sequence[BoundModel]
    points: np.ndarray  # the positions in the store that any model is scored on, sorted
    n_in_sample: Sequence[int]  # for each model, how many of its scored rows it was fitted on
    accelerate: Accelerate

    @property
    def labels(self) -> np.ndarray:
        """The `point` label of every row of the store."""
        return self.store.variables["point"].values

    @property
    def families(self) -> list[str]:
        """The family of each model, or nothing if none has one. A model with none is its own."""
        if all(model.family is None for model in self.declared):
            return []
        declared_and_bound = zip(self.declared, self.models, strict=True)
        return [str(declared.family or bound.name) for declared, bound in declared_and_bound]

    @property
    def ensemble_weights(self) -> list[float] | None:
        """The weight of each model, if any has one."""
        weights = [float(model.ensemble_weight) for model in self.declared]
        return None if set(weights) == {1} else weights

    def rows_of_families(self) -> list[np.ndarray]:
        """Return, for each model, the sorted rows that any model of its family is scored on.

        If no family is named, all the models are one family.
        """
        families = self.families
        if not families:
            return [self.points] * len(self.models)
        is_scored = {family: np.zeros(len(self.labels), bool) for family in families}
        for family, bound in zip(families, self.models, strict=True):
            is_scored[family][bound.rows] = True
        rows = {family: np.flatnonzero(mask) for family, mask in is_scored.items()}
        return [rows[family] for family in families]
