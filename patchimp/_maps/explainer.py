"""The predictions and the attributions at any cells, with blanks where a model refuses one."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from patchimp._inputs.pool import Pool
from patchimp._maps.covariates import past_of, present_of
from patchimp._maps.models import MappedModels, MeanPrediction
from patchimp._maps.refusals import Sieve


class Attributor(Protocol):
    """One way to find the attributions of cells."""

    @property
    def draws(self) -> int:
        """How many walks a cell takes, which stands for its cost."""
        ...

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return the (unit, row, output) attributions of a pool's rows, for the models' mean."""
        ...


class Predicted(NamedTuple):
    """What the models predict for some rows."""

    now: MeanPrediction
    before: MeanPrediction | None  # for their past, in a map of change

    @property
    def is_blank(self) -> np.ndarray:
        """Whether each row lacks a prediction, now or before."""
        if self.before is None:
            return self.now.is_blank
        return self.now.is_blank | self.before.is_blank

    def blanked(self, is_blank: np.ndarray) -> "Predicted":
        """Return the same predictions, with NaN throughout some rows."""
        before = None if self.before is None else self.before.blanked(is_blank)
        return Predicted(self.now.blanked(is_blank), before)


class Explained(NamedTuple):
    """All that is known of some rows. A row that a model refuses is NaN throughout."""

    predicted: Predicted
    attribution: np.ndarray  # (unit, row, output)


@dataclass(frozen=True, eq=False)
class Explainer:
    models: MappedModels
    witness: Pool  # one row that the models accept, to tell a refusal from a breakdown

    def predict(self, pool: Pool) -> Predicted:
        """Predict a pool's rows, and their past if they have one."""
        now = self._predict(replace(pool, values=present_of(pool.values)))
        past = past_of(pool.values)
        return Predicted(now, self._predict(replace(pool, values=past)) if past else None)

    def explain(self, pool: Pool, attributor: Attributor) -> Explained:
        """Predict and attribute a pool's rows.

        A row is also blank if a model accepts it, and refuses a mixture of it and a donor.
        """
        predicted = self.predict(pool)
        attribution = self.attribute(pool, attributor, is_wanted=~predicted.is_blank)
        return Explained(predicted.blanked(np.isnan(attribution[0, :, 0])), attribution)

    def attribute(self, pool: Pool, attributor: Attributor, is_wanted: np.ndarray) -> np.ndarray:
        """Return (unit, row, output) attributions, with NaN at rows refused or not wanted.

        The `Sieve` finds the rows that a model refuses, and attributes the others.
        """
        question = self.models.question
        attribution = np.full((len(question.units), len(pool.rows), question.width), np.nan)
        sieve = Sieve(partial(attributor.attribute, self.models), self.witness)
        if is_wanted.all():
            return sieve.fill(attribution, pool)
        rows = np.flatnonzero(is_wanted)
        if len(rows):
            attribution[:, rows] = sieve.fill(attribution[:, rows], pool.subset(rows))
        return attribution

    def _predict(self, pool: Pool) -> MeanPrediction:
        """Return the models' mean prediction of a pool's rows, with NaN where one refuses."""
        blanks = np.full(
            (len(self.models.runners), len(pool.rows), self.models.question.width), np.nan
        )
        return self.models.combine(Sieve(self.models.outputs, self.witness).fill(blanks, pool))
