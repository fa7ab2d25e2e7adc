"""The pairs of a recipient and its donor on which the skill lost was measured.

There is a pair for each draw and row. Its *roles* are the points that it needs: the recipient and
then the donor. Pooled models may each have given the recipient another donor, which adds roles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._metrics.jackknife import Jackknife
from patchimp._report.clusters import Clusters
from patchimp._report.contents import settings_of
from patchimp._report.ensembles import Ensemble
from patchimp._report.jackknife import check_each_once, check_held_out
from patchimp._report.kinds.kind import Kind
from patchimp._report.kinds.skill_lost.saved_models import is_gain, metric_to_score
from patchimp._report.kinds.skill_lost.scoring import EnsembleScorer, models_to_score
from patchimp._report.points import donor_labels, holds_all_points

_VACANT = -1  # in place of a donor's position


class SavedRun:
    """A result's models, and the labels of their donors."""

    def __init__(self, kind: Kind, result: xr.Dataset, combine: str) -> None:
        """Read what an interval of the skill lost needs from a result: models, points and donors.

        ``has_given_donors`` says that the user named the donors. ``is_gain`` says that importances
        are skill gained over a baseline, and ``draws_are_fits`` that each draw is a new fit.
        """
        self.metric = metric_to_score(result, "An interval")
        self.models = models_to_score(result, self.metric, combine)
        check_held_out(result)
        self._scored_points, self._combine = kind.scored_points(result), combine
        self.has_given_donors = holds_all_points(result) and bool(settings_of(result).get("donors"))
        self.is_gain = is_gain(result)
        self.draws_are_fits = "draw_baseline_prediction" in result.variables
        donors = donor_labels(result)
        if donors is None:  # as under a mean fill, so each point stands in as its own donor
            shape = [result.sizes[name] for name in ("model", "draw", "point")]
            donors = np.broadcast_to(result["point"].values, shape)
        self.donor_labels = donors  # (model, draw, point)

    def scorers(self, mask: np.ndarray) -> list[EnsembleScorer]:
        """Return a scorer for each ensemble that can be scored at the points in a mask."""
        ensembles = self._scored_points.ensembles(mask, self._combine)
        scorers = [EnsembleScorer(ensemble, self.models, self.metric) for ensemble in ensembles]
        return [scorer for scorer in scorers if scorer.can_be_scored]

    def roles(self, ensemble: Ensemble, point_and_donor_labels: pd.Index) -> np.ndarray:
        """Return the positions of each pair's recipient and donors, as (role, draw, row).

        They are among the labels, which are the result's points and then all other donors. The
        first role is the recipient. Members that gave a row different donors need a role each, and
        a role that a row does not need repeats the recipient.
        """
        draw_count = self.donor_labels.shape[1]
        recipients = np.broadcast_to(ensemble.rows, (draw_count, len(ensemble.rows)))
        donor_roles: list[np.ndarray] = []
        for member in ensemble.members:
            labels = self.donor_labels[member.model_number][:, member.rows]
            donor_positions = point_and_donor_labels.get_indexer(pd.Index(labels.ravel())).reshape(
                labels.shape
            )
            role = _role_with_room(donor_roles, member.ensemble_positions, donor_positions)
            if role is None:
                role = np.full(recipients.shape, _VACANT)
                donor_roles.append(role)
            role[:, member.ensemble_positions] = donor_positions
        filled_roles = [np.where(role == _VACANT, recipients, role) for role in donor_roles]
        return np.stack([recipients, *filled_roles])


def _role_with_room(
    roles: Sequence[np.ndarray], row_positions: np.ndarray, donors: np.ndarray
) -> np.ndarray | None:
    """Return the first of the (draw, row) ``roles`` that can take these donors, if any can.

    ``donors`` are (draw, some rows), for the rows at ``row_positions``. A role can take them if it
    is vacant there, or holds the same donors.
    """
    for role in roles:
        holders = role[:, row_positions]
        if ((holders == _VACANT) | (holders == donors)).all():
            return role
    return None


class Contribution(NamedTuple):
    """One ensemble's part in an estimate: ``signed_weight`` times its change in skill."""

    result_number: int
    scorer: EnsembleScorer
    signed_weight: float


class PairSet(NamedTuple):
    """Some pairs, and the contributions that are measured on them. Seeds share their pairs."""

    roles: np.ndarray  # (role, draw, row), as from `SavedRun.roles`
    contributions: list[Contribution]

    @property
    def draws(self) -> int:
        """The number of draws."""
        return self.roles.shape[1]

    @property
    def _first_scorer(self) -> EnsembleScorer:
        """The scorer of the first ensemble on these pairs. All have the same metric and targets."""
        return self.contributions[0].scorer

    def is_sample_of(self, scorer: EnsembleScorer, roles: np.ndarray) -> bool:
        """Return whether another ensemble has the same pairs, targets and weights."""
        return (
            np.array_equal(self.roles, roles)
            and np.array_equal(self._first_scorer.observed, scorer.observed)
            and np.array_equal(self._first_scorer.ensemble.weights, scorer.ensemble.weights)
        )

    def jackknife(self, clusterings: Sequence[np.ndarray]) -> Jackknife:
        """Return the pairs with their deletions, given each clustering's cluster of each point.

        ``self.roles`` holds the (role, draw, row) points of each pair's recipient and donors.
        """
        observed = np.tile(self._first_scorer.observed, self.draws)
        weights = np.tile(self._first_scorer.ensemble.weights, self.draws)
        roles_by_pair = self.roles.reshape(len(self.roles), -1)
        of_roles = [(clusters.max() + 1, clusters[roles_by_pair]) for clusters in clusterings]
        return Jackknife(observed, weights, of_roles)

    def can_delete_any(self, cluster_of_point: np.ndarray) -> bool:
        """Return whether the pairs can be scored without any one cluster."""
        sample = self.jackknife([cluster_of_point])
        if self._first_scorer.needs_variation:
            return bool(sample.keeps_variation().all())
        return bool(sample.keeps_points().all())


def pair_sets(
    runs: Sequence[SavedRun],
    scorers_of_runs: Sequence[Sequence[EnsembleScorer]],
    point_and_donor_labels: pd.Index,
) -> list[PairSet]:
    """Group the ensembles of one or two results by the (recipient, donor) pairs that they use.

    Each ensemble contributes to the estimate with a signed weight. That is negative for a second
    result, and turned again if importances are gains.
    """
    sets: list[PairSet] = []
    for number, (run, scorers_of_run) in enumerate(zip(runs, scorers_of_runs, strict=True)):
        sign = -1 if number else 1
        if run.is_gain:
            sign = -sign
        total_weight = sum(scorer.ensemble.weight_in_mean for scorer in scorers_of_run)
        for scorer in scorers_of_run:
            contribution = Contribution(
                number, scorer, sign * scorer.ensemble.weight_in_mean / total_weight
            )
            roles = run.roles(scorer.ensemble, point_and_donor_labels)
            same_pairs = next((known for known in sets if known.is_sample_of(scorer, roles)), None)
            if same_pairs is None:
                sets.append(PairSet(roles, [contribution]))
            else:
                same_pairs.contributions.append(contribution)
    return sets


def points_and_donors(result: xr.Dataset, runs: Sequence[SavedRun], clusters: Clusters) -> pd.Index:
    """Return the labels of the result's points, and then of any donors that it does not hold."""
    check_each_once(result)
    point_labels = result.indexes["point"]
    donor_labels_by_model = []
    for run in runs:
        for labels, model in zip(run.donor_labels, run.models, strict=True):
            donor_labels_by_model.append(pd.unique(labels[:, model.rows].ravel()))
    outside_labels = pd.Index(np.concatenate(donor_labels_by_model).astype(np.int64)).difference(
        point_labels
    )
    if not outside_labels.size:
        return point_labels
    if any(run.has_given_donors for run in runs):
        raise PatchimpError(
            "No valid interval is known where `donors` names points that were not scored. Take "
            "donors from the scored rows, or leave out `ci`."
        )
    if not clusters.are_single_points:
        raise PatchimpError(
            "An interval needs the donors' clusters too, and their points were dropped from this "
            "result. Mask them instead, as in result.where(result['x'] < 500), or pass the whole "
            "result and that condition as `by`."
        )
    return point_labels.append(outside_labels)
