"""The prediction and the attributions at any cells, with blanks where a model refuses one."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from patchimp._inputs.pool import Pool
from patchimp._maps.models import MappedModels, MeanPrediction
from patchimp._maps.refusals import Sieve


class Attributor(Protocol):
    """One way to find the attributions of cells. It is sent to the workers without the models."""

    @property
    def draws(self) -> int:
        """How many walks a cell takes, which stands for its cost."""
        ...

    def attribute(self, models: MappedModels, pool: Pool) -> np.ndarray:
        """Return the (unit, row, output) attributions of a pool's rows, for the models' mean."""
        ...


class Explained(NamedTuple):
    """What is known of some rows. A row that a model refuses is NaN throughout."""

    prediction: MeanPrediction
    attribution: np.ndarray  # (unit, row, output)


@dataclass(frozen=True, eq=False)
class Explainer:
    models: MappedModels
    witness: Pool  # one row that the models accept, to tell a refusal from a breakdown

    def outputs(self, pool: Pool) -> np.ndarray:
        """Return the models' own (model, row, output) predictions, with NaN at refused rows."""
        question = self.models.question
        blanks = np.full((len(question.models), len(pool.rows), question.width), np.nan)
        return Sieve(self.models.outputs, self.witness).fill(blanks, pool)

    def predict(self, pool: Pool) -> MeanPrediction:
        return self.models.combine(self.outputs(pool))

    def explain(self, pool: Pool, attributor: Attributor) -> Explained:
        """Predict and attribute a pool's rows.

        A row is also blank if a model accepts it, and refuses a mixture of it and a donor.
        """
        prediction = self.predict(pool)
        is_predicted = ~np.isnan(prediction.in_units[:, 0])
        attribution = self.attribute(pool, attributor, is_predicted)
        is_blank = np.isnan(attribution[0, :, :1])
        with_blanks = (np.where(is_blank, np.nan, values) for values in prediction)
        return Explained(MeanPrediction(*with_blanks), attribution)

    def attribute(self, pool: Pool, attributor: Attributor, is_predicted: np.ndarray) -> np.ndarray:
        """Return (unit, row, output) attributions, with NaN at refused and unpredicted rows."""
        question = self.models.question
        attribution = np.full((len(question.units), len(pool.rows), question.width), np.nan)
        sieve = Sieve(lambda rows: attributor.attribute(self.models, rows), self.witness)
        if is_predicted.all():
            return sieve.fill(attribution, pool)
        rows = np.flatnonzero(is_predicted)
        if len(rows):
            attribution[:, rows] = sieve.fill(attribution[:, rows], pool.subset(rows))
        return attribution
