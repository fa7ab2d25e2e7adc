"""The method `Conditional`, and the question that it puts to a study."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import TASK_BYTES
from patchimp._inputs.covers import covering_parts, narrowed
from patchimp._inputs.pool import Pool, row_bytes
from patchimp._methods.conditional.normal_scores import PoolScores
from patchimp._methods.conditional.sampler import Sampler
from patchimp._methods.conditional.store_scores import StoreScores
from patchimp._methods.method import Method
from patchimp._methods.question import Question, Reduced
from patchimp._methods.skill import MetricChoice, SkillLost, check_metric
from patchimp._methods.study import Study
from patchimp._routes.rounding import keep_unchanged

_COPIES_IN_SCORES = 6  # of a row: its scores, deviations and residuals, in double precision


@dataclass(frozen=True, kw_only=True, eq=False)
class Conditional(Method):
    """What does a feature add, given the model's other inputs?

    Each point keeps what the other features say about this one, and takes the rest from its
    donor. The summary gains ``explained``, the feature's R² on the others.

    Parameters
    ----------
    draws, metric, seed
        As in `Permutation`, and giving the same donors.

    Examples
    --------
    >>> import patchimp as pi
    >>> print(pi.Conditional(draws=10))
    conditional permutation, 10 draws
    """

    draws: int = 5
    metric: MetricChoice = None
    seed: int = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        check_metric(self.metric)

    def question(self, study: Study) -> Question:
        return _GivenTheOthers(self, study)

    def _title(self) -> str:
        return "conditional permutation"


class _GivenTheOthers(SkillLost[Conditional]):
    """Swaps each feature with made-up rows, in which a `Sampler` has drawn it anew."""

    def __init__(self, method: Conditional, study: Study) -> None:
        """Narrow each model's runner to its covers, and fit the samplers of new values."""
        super().__init__(method, study)
        # Each draw copies its rows, so they hold only the cells that the model reads.
        self.covers_by_model = [covering_parts(bound.inputs.parts) for bound in self.models]
        # The runners come first, so that a faulty model is refused before the store is read.
        self.cover_runners = [
            runner.with_inputs(narrowed(runner.bound.inputs, covers))
            for runner, covers in zip(self.runners, self.covers_by_model, strict=True)
        ]
        self.samplers = self._fit_samplers()

    def _fit_samplers(self) -> list[Sampler]:
        """Return the sampler of each model. Models that read the same cells share one."""
        study = self.study
        sampler_of_cells: dict[str, Sampler] = {}
        samplers = []
        for covers in self.covers_by_model:
            parts = list(covers.values())
            cells_key = repr([(part.source, part.channels, part.shape) for part in parts])
            if cells_key not in sampler_of_cells:
                store_scores = StoreScores(study.store, parts, study.points)
                sampler = Sampler(store_scores, self.units, study.points, self.method.seed)
                sampler_of_cells[cells_key] = sampler
            samplers.append(sampler_of_cells[cells_key])
        return samplers

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Return the pool's (case, row, output) cases, a batch of rows at a time."""
        covers = self.covers_by_model[model]  # by the name of the store's array
        values = {name: cover.select(pool.values[name]) for name, cover in covers.items()}
        covered_pool = replace(pool, values=values)

        most_copies = max(TASK_BYTES // row_bytes(values), 1)
        rows_in_batch = most_copies // (self.draws + _COPIES_IN_SCORES)
        draw_batches = even_slices(self.draws, most_copies)
        cases_by_batch = []
        for rows in even_slices(len(pool.rows), rows_in_batch):
            batch = covered_pool.subset(np.arange(rows.start, rows.stop))
            cases_by_batch.append(self._predict_batch(model, batch, draw_batches))
        return np.concatenate(cases_by_batch, axis=1)

    def _predict_batch(self, model: int, pool: Pool, draw_batches: list[slice]) -> np.ndarray:
        """Return the (case, row, output) cases of a pool that holds just the model's covers.

        Units that share no channel are drawn anew together, into made-up rows that serve as donors.
        """
        runner = self.cover_runners[model]
        sampler = self.samplers[model]
        scores = PoolScores(sampler.channels, pool.values)

        n_rows = len(pool.rows)
        swapped = np.empty((len(self.units), self.draws, n_rows, self.width), self.dtype)
        baseline = None
        for units in sampler.disjoint_units:  # lists of units' numbers
            for draws in draw_batches:
                made_up_rows = sampler.new_rows(pool, scores, units, draws)
                made_up_pool = pool.donated_by(made_up_rows, _made_up_donors(pool.donors[draws]))
                cases = runner.predict(made_up_pool, [(unit,) for unit in units])
                if baseline is None:
                    baseline = cases[0]
                drawn_cases = keep_unchanged(cases[1:], cases[0], baseline)
                swapped[units, draws] = drawn_cases.reshape(len(units), -1, n_rows, self.width)
        assert baseline is not None
        return np.concatenate([baseline[None], swapped.reshape(-1, n_rows, self.width)])

    def finish(self, reduced: Reduced) -> Reduced:
        """Add ``explained``, each feature's R² on the others, marked as a column of the summary."""
        explained = np.stack([sampler.r_squared for sampler in self.samplers])
        column = xr.Variable(("model", "feature"), explained, {"in_summary": 1})
        return super().finish(reduced) | {"explained": column}

    def digests(self) -> dict[str, str | None]:
        store_digests = [sampler.digest for sampler in self.samplers]
        return {"the values of the store's points": str(store_digests)}


def _made_up_donors(donors: np.ndarray) -> np.ndarray:
    """Give each (draw, row) the row that was made up for it, as `Pool.donated_by` counts them.

    A row that is its own donor stays so. It lies before the made-up rows, at a negative position.
    ``donors`` are the real (draw, row) ones, as positions in the pool.
    """
    n_rows = donors.shape[1]
    rows = np.arange(n_rows)
    made_up_positions = np.arange(donors.size).reshape(donors.shape)
    return np.where(donors == rows, rows - n_rows, made_up_positions)
