"""Who predicts which rows: cohorts of models that share their donors, cut into spans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from patchimp._core.arrays import digest
from patchimp._inputs.pool import pool_of
from patchimp._methods.donors import Donors
from patchimp._methods.question import Question


class Span(NamedTuple):
    """One task's share of the predicting. Its rows are read once for all its models."""

    models: tuple[int, ...]
    stretch: range  # of the models' cycle of donors; each model predicts its own rows in it
    cases: range

    def saved(self) -> list[list[int]]:
        """Return the span as JSON can hold it."""
        stretch, cases = self.stretch, self.cases
        return [list(self.models), [stretch.start, stretch.stop], [cases.start, cases.stop]]

    @classmethod
    def from_saved(cls, saved: Sequence[Sequence[int]]) -> "Span":
        """Remake a span from JSON: its models, and the ends of its ranges of cycle and cases."""
        models, stretch, cases = saved
        return cls(tuple(models), range(*stretch), range(*cases))


class SpanRows(NamedTuple):
    """The rows of the store that a span reads."""

    rows: np.ndarray  # those to predict, then their other donors, then the question's other rows
    donors: np.ndarray  # (draw, row to predict) positions in `rows`
    positions: np.ndarray  # of the rows to predict, in the cycle


@dataclass(frozen=True)
class Cohort:
    """Models that have the same donors, such as the folds or the seeds of one family."""

    cycle: Donors  # of all the family's rows
    positions_by_model: dict[int, np.ndarray]  # of each model's rows in the cycle, sorted
    other_rows: np.ndarray

    def positions_in(self, model: int, stretch: range) -> np.ndarray:
        """Return the positions of a model's rows that lie in a stretch of the cycle."""
        return self.positions_by_model[model][self.among_own_rows(model, stretch)]

    def among_own_rows(self, model: int, stretch: range) -> slice:
        """Return where a stretch of the cycle begins and ends among a model's own rows."""
        start, stop = np.searchsorted(
            self.positions_by_model[model], [stretch.start, stretch.stop]
        ).tolist()
        return slice(start, stop)

    def rows_of(self, model: int) -> np.ndarray:
        """Return the rows of the store that a model predicts, in the order of the cycle."""
        return self.cycle.rows[self.positions_by_model[model]]

    def span_rows(self, span: Span) -> SpanRows:
        """Return the rows of the store that a span reads: its own, their donors, and any others.

        Its stretch is a range of the cycle. With the rows go the (draw, row) positions of the
        donors among them, and the positions of its own rows in the cycle.
        """
        is_predicted = np.zeros(len(span.stretch), bool)
        for model in span.models:
            is_predicted[self.positions_in(model, span.stretch) - span.stretch.start] = True
        positions = span.stretch.start + np.flatnonzero(is_predicted)
        rows, donors = pool_of(self.cycle.rows[positions], self.cycle.donors[:, positions])
        return SpanRows(np.concatenate([rows, self.other_rows]), donors, positions)


def cohorts_of(question: Question) -> list[Cohort]:
    """Draw the donors, once for each set of models that have the same family's rows."""
    models_by_rows: dict[str | None, list[int]] = {}  # their numbers, by a digest of the rows
    for model in range(len(question.models)):
        rows_digest = digest([question.family_rows[model], question.other_rows(model)])
        models_by_rows.setdefault(rows_digest, []).append(model)

    cohorts = []
    for models in models_by_rows.values():
        cycle = question.donors(question.family_rows[models[0]])
        positions_by_model = {
            model: _positions_in_cycle(cycle, question.predicted_rows(model)) for model in models
        }
        cohorts.append(Cohort(cycle, positions_by_model, question.other_rows(models[0])))
    return cohorts


def _positions_in_cycle(cycle: Donors, rows: np.ndarray) -> np.ndarray:
    """Return the sorted positions in a cycle of some of its rows."""
    if len(rows) == len(cycle.rows):
        return np.arange(len(rows))
    return np.flatnonzero(np.isin(cycle.rows, rows))
