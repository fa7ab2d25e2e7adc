"""The method, and its question."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.arrays import even_slices
from patchimp._inputs.covers import covering_parts, narrowed
from patchimp._inputs.pool import Pool, pool_of, row_bytes
from patchimp._methods.conditional.normal_scores import PoolScores
from patchimp._methods.conditional.sampler import Sampler
from patchimp._methods.conditional.store_scores import StoreScores
from patchimp._methods.method import Method
from patchimp._methods.question import Question, Reduced
from patchimp._methods.skill import SkillLost, check_metric
from patchimp._methods.study import Study
from patchimp._routes.rounding import keep_unchanged

_BYTES_AT_ONCE = 64 << 20
_COPIES_IN_SCORES = 6  # scores, deviations and residuals, in double precision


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
    metric: str | Callable[..., Any] | None = None
    seed: int = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        check_metric(self.metric)

    def question(self, study: Study) -> Question:
        return _GivenTheOthers(self, study)

    def _title(self) -> str:
        return "conditional permutation"


class _GivenTheOthers(SkillLost):
    def __init__(self, method: Conditional, study: Study) -> None:
        super().__init__(method, study)
        fitted = {}
        self.parts = [covering_parts(bound.inputs.parts) for bound in self.models]
        self.narrowed = [
            runner.with_inputs(narrowed(runner.bound.inputs, covers))
            for runner, covers in zip(self.runners, self.parts, strict=True)
        ]
        self.samplers: list[Sampler] = []
        for parts in self.parts:
            cells = repr([(part.source, part.channels, part.shape) for part in parts.values()])
            if cells not in fitted:
                stored = StoreScores(study.store, list(parts.values()), study.points)
                fitted[cells] = Sampler(stored, self.units, study.points, self.method.seed)
            self.samplers.append(fitted[cells])

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Only the cells that the model reads, a few rows at a time, as each draw is a copy."""
        values = {name: part.select(pool.values[name]) for name, part in self.parts[model].items()}
        fitting = max(_BYTES_AT_ONCE // row_bytes(values), 1)
        found = []
        for rows in even_slices(len(pool.rows), fitting // (self.draws + _COPIES_IN_SCORES)):
            taken, donors = pool_of(np.arange(rows.start, rows.stop), pool.donors[:, rows])
            own = {name: array[taken] for name, array in values.items()}
            few = replace(
                pool, values=own, donors=donors, rows=pool.rows[rows], labels=pool.labels[rows]
            )
            found.append(self._predict_few(model, few, even_slices(self.draws, fitting)))
        return np.concatenate(found, axis=1)

    def _predict_few(self, model: int, pool: Pool, sets_of_draws: list[slice]) -> np.ndarray:
        runner, sampler, size = self.narrowed[model], self.samplers[model], len(pool.rows)
        scores, baseline = PoolScores(sampler.channels, pool.values), None
        shape = len(self.units), self.draws, size, self.width
        swapped = np.empty(shape, runner.reference.dtype)
        for units in sampler.rounds:
            for draws in sets_of_draws:
                own, alone = np.arange(size), pool.donors[draws] == np.arange(size)
                # Counted from the first made-up row, so the points' own lie before it.
                donors = np.where(alone, own - size, np.arange(alone.size).reshape(alone.shape))
                new = pool.donated_by(sampler.new_rows(pool, scores, units, draws), donors)
                cases = runner.predict(new, [(unit,) for unit in units])
                baseline = cases[0] if baseline is None else baseline
                cases = keep_unchanged(cases, cases[0], baseline)
                swapped[units, draws] = cases[1:].reshape(len(units), -1, *shape[2:])
        return np.concatenate([cases[:1], swapped.reshape(-1, *shape[2:])])

    def finish(self, reduced: Reduced) -> Reduced:
        explained = np.stack([sampler.explained for sampler in self.samplers])
        column = xr.Variable(("model", "feature"), explained, {"in_summary": 1})
        return super().finish(reduced) | {"explained": column}

    def digests(self) -> dict[str, str | None]:
        return {"the values of the store's points": str([own.digest for own in self.samplers])}
