"""The first pass: how much each feature interacts with all the others together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import xarray as xr

from patchimp._core.streams import Stream, generator
from patchimp._inputs.pool import Pool
from patchimp._methods.interactions.departures import strength, without_rounding
from patchimp._methods.question import Question, Settings, Slab, Variables
from patchimp._methods.study import Study
from patchimp._routes.runner import Runner

# It meets a share of the second pass's donors, within bounds. The fewest found 99% of a forest's
# forty leading pairs among 170 layers, and more can find an interaction that few points have.
_SHARE_OF_DONORS = 1 / 8
_FEWEST_DONORS, _MOST_DONORS = 256, 4096
_FEWEST_ROWS = 8  # for each model, however small its fold


class PassSettings(Settings, Protocol):
    """What both passes need of `Interactions`."""

    @property
    def draws(self) -> int: ...

    @property
    def seed(self) -> int: ...


class Screening(Question):
    """A feature's swap is made both ways: into the row, and from the row into its donor.

    If the feature acts alone, the two changes cancel. Their sum is its departure.
    """

    ranked_by = "total_interaction"

    def __init__(self, method: PassSettings, study: Study, runners: Sequence[Runner]) -> None:
        """Ask it of a sample of the study's points, with runners that have been tried already."""
        wanted_donor_count = int(_SHARE_OF_DONORS * method.draws * len(study.points))
        donor_count = min(max(wanted_donor_count, _FEWEST_DONORS), _MOST_DONORS)
        super().__init__(method, _sampled(study, donor_count, method.seed))
        self.draws = min(method.draws, math.ceil(donor_count / len(self.study.points)))
        self._tried_runners = runners

    def runner_for(self, model: int) -> Runner:
        return self._tried_runners[model]

    @property
    def predictions(self) -> int:
        """The baseline and, in each draw, the donor as it is and each unit's swap both ways."""
        return 1 + self.draws * (2 * len(self.units) + 1)

    def predict(self, model: int, pool: Pool) -> np.ndarray:
        """Return the (case, row, output) baseline, and each feature's departure from acting alone.

        It is swapped into the row and into the donor. Without interactions, the two changes cancel.
        """
        runner = self.runners[model]
        into_rows, into_donors = runner.predict(pool), runner.predict(_from_the_donors(pool))
        shape = (len(self.units), *pool.donors.shape, self.width)  # (feature, draw, row, output)
        row_changes = (into_rows[1:] - into_rows[0]).reshape(shape)
        donor_changes = (into_donors[1:] - into_donors[0]).reshape(shape)
        departures = without_rounding(row_changes + donor_changes, runner)
        return np.concatenate([into_rows[:1], *departures])

    def variables(self) -> Variables:
        return {"total_interaction": (("model", "feature", *self.by_output), float)}

    def reduce(self, slab: Slab) -> Mapping[str, np.ndarray]:
        cases = slab.read(self.cases_of(slab.features))  # (feature * draw, row, output)
        departures = cases.reshape(-1, self.draws, *cases.shape[1:])
        weights = self.targets.weights[self.models[slab.model].rows]
        return {"total_interaction": strength(departures, weights)}


def leading_features(screened: xr.Dataset, count: int) -> list[int]:
    """Return the sorted numbers of the features that interact most, from a screening's result.

    Models and outputs may be in any units, so each counts by its predictions' variance.
    """
    variances = screened["baseline_prediction"].astype(float).var("point")
    shares_of_variance = screened["total_interaction"] ** 2 / variances.where(variances > 0, 1)
    share_by_feature = shares_of_variance.sum(
        [dimension for dimension in shares_of_variance.dims if dimension != "feature"]
    )
    return sorted(np.argsort(-share_by_feature.values, kind="stable")[:count].tolist())


def _sampled(study: Study, point_count: int, seed: int) -> Study:
    """Return the study with about so many of its points. Weightless ones come last."""
    if len(study.points) <= point_count:
        return study
    by_label = study.points[np.argsort(study.labels[study.points])]  # whatever the store's order
    shuffled = generator(seed, Stream.SCREENED_POINTS).permutation(by_label)
    rows_in_order = shuffled[np.argsort(study.targets.weights[shuffled] == 0, kind="stable")]
    rank_of_row = np.zeros(len(study.labels), np.intp)
    rank_of_row[rows_in_order] = np.arange(len(rows_in_order))

    models = []
    for bound in study.models:
        ranks = np.sort(rank_of_row[bound.rows])
        count = max(np.count_nonzero(ranks < point_count), _FEWEST_ROWS)
        models.append(replace(bound, rows=np.sort(rows_in_order[ranks[:count]])))
    points = np.unique(np.concatenate([bound.rows for bound in models]))
    return replace(study, models=models, points=points)


def _from_the_donors(pool: Pool) -> Pool:
    """Return a pool with one draw, in which the (draw * row) donors take from their recipients.

    Each is known by its recipient's row and label, should a message need one.
    """
    draws, row_count = pool.donors.shape
    recipients = np.tile(np.arange(row_count), draws)
    positions = np.concatenate([pool.donors.ravel(), np.arange(row_count)])
    return replace(
        pool,
        values={name: array[positions] for name, array in pool.values.items()},
        donors=pool.donors.size + recipients[None],
        rows=pool.rows[recipients],
        labels=pool.labels[recipients],
    )
