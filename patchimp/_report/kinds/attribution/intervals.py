"""Intervals for a ranking of Shapley values: a linearised jackknife over clusters of points.

A point counts twice: by its own term, and as part of the background that all values are measured
from. docs/methods.md gives the coverage.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._metrics.scale import Scale
from patchimp._report.clusters import Clusters
from patchimp._report.contents import names
from patchimp._report.jackknife import (
    Deletions,
    Design,
    Spread,
    check_held_out,
    jackknife_spread,
    sum_of_spreads,
)
from patchimp._report.kinds.attribution.table import Terms, terms_of
from patchimp._report.kinds.kind import Kind
from patchimp._report.points import is_whole, scored_points


def deletions(
    kind: Kind,
    results: Sequence[xr.Dataset],
    masks: Sequence[np.ndarray],
    clusters: Within,
    combine: str,
) -> Deletions:
    """Return a design for each set of points, and each feature's terms."""
    sources = [_Source(kind, result, combine) for result in results]
    known = Clusters(results[0], clusters)
    designs = [_AttributionDesign(sources, mask, known, combine) for mask in masks]
    return Deletions(designs, zip(*(source.terms for source in sources), strict=True))


class _Source:
    """One result's terms, and how a move of the background changes them."""

    def __init__(self, kind: Kind, result: xr.Dataset, combine: str) -> None:
        if not is_whole(result):
            raise PatchimpError(
                "An interval needs all the points that the values were measured from, each once. "
                "Pass the whole result, and choose the points with `by`, as in "
                "by=result['x'] < 500."
            )
        self.terms = Terms(kind, result, combine)
        self.backgrounds = [np.flatnonzero(own) for own in scored_points(result)]
        # Of each model, (2, draw, point): where in its background a point's donor and taker are.
        donors = result.variables["donor"].transpose("model", "draw", "point").values
        self._partners = np.zeros((len(donors), 2, *donors.shape[1:]), np.intp)
        for own, labels, rows in zip(self._partners, donors, self.backgrounds, strict=True):
            places = result.get_index("point")[rows].get_indexer(labels[:, rows].ravel())
            own[0][:, rows] = places.reshape(-1, len(rows))
            own[1][:, rows] = own[0][:, rows].argsort(axis=1)
        if self.terms.is_sage:
            check_held_out(result)
            raw = result.variables["baseline_prediction"].transpose("model", "point", ...).values
            self.centred, self.slopes = zip(
                *(
                    _in_space_of_loss(own.reshape(len(own), -1), transform)
                    for own, transform in zip(raw, names(result, "transform"), strict=True)
                ),
                strict=True,
            )

    def as_partner(self, model: int, rows: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """What each point adds besides, through interactions, as seen in the draws where it met
        these rows. ``deviations`` are their weighted (draw, row) terms less the rows' means."""
        size = len(self.backgrounds[model])
        donors, takers = (own.take(rows, axis=1).ravel() for own in self._partners[model])
        flat = deviations.ravel() / len(deviations)
        return np.bincount(donors, flat, size) + np.bincount(takers, flat, size)

    def as_background(
        self,
        model: int,
        rows: np.ndarray,
        shares: np.ndarray,
        values: np.ndarray,
        signs: np.ndarray,
    ) -> np.ndarray:
        """What each point of a model's background adds to the weighted sum of some rows' terms.

        It lowers every value by its own, over the number of points: exactly so if the features'
        effects add up. SAGE's term is then the value times (2 target - prediction - mean
        prediction), in which the prediction stands in for the target.
        """
        background = self.backgrounds[model]
        if not self.terms.is_sage:
            added = values[model, background] @ (shares @ signs)
        else:
            own, centred = values[model] * self.slopes[model], self.centred[model]
            added = own[background] @ (shares @ centred[rows])
            added += centred[background] @ (shares @ own[rows])
        return -added / len(background)


class _AttributionDesign(Design[tuple[np.ndarray, np.ndarray]]):
    """It reads a feature's terms and values from each result, as `Terms` yields them."""

    def __init__(
        self, sources: Sequence[_Source], mask: np.ndarray, clusters: Clusters, combine: str
    ) -> None:
        self.sources = sources
        used = np.zeros(len(mask), bool)
        for source in sources:
            used[np.concatenate(source.backgrounds)] = True
        ensembles = [source.terms.points.ensembles(mask, combine) for source in sources]
        super().__init__(ensembles, clusters, used)

    def spread(self, feature: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Spread]:
        influences = []  # each is some rows, their shares, and what they add
        by_draws: dict[int, np.ndarray] = {}  # results may share their draws, and so their noise
        for sign, source, ensembles, (terms, values) in zip(
            (1, -1), self.sources, self.ensembles, feature, strict=False
        ):
            deviations = by_draws.setdefault(terms.shape[1], np.zeros(terms.shape[1:3]))
            for ensemble in ensembles:
                factor, shares = sign * ensemble.share, ensemble.row_shares
                of_rows = terms_of(ensemble, terms, values)
                signs, mean = np.sign(ensemble.mean(values, axis=0)), of_rows.mean(axis=0)
                influences.append((ensemble.rows, shares, factor * shares * (mean - mean @ shares)))
                for member in ensemble.members:
                    model, theirs, places, _ = member
                    parts = shares[places] * ensemble.votes(member)
                    own = parts * (of_rows - mean).take(places, axis=1)
                    deviations[:, theirs] += factor * own
                    added = source.as_background(model, theirs, parts, values, signs[places])
                    added = added + source.as_partner(model, theirs, own)
                    even = np.full(len(added), 1 / len(added))
                    influences.append((source.backgrounds[model], even, factor * added))
        shared, own_noise = [], 0.0
        for deviations in by_draws.values():
            # All points share a draw's order of the features, so no cluster shows that noise.
            freedom = max(len(deviations) - 1, 1)
            of_points, of_all = (
                np.square(own).sum() / len(own) / freedom for own in (deviations, deviations.sum(1))
            )
            shared.append(Spread(max(of_all - of_points, 0), freedom))
            own_noise += of_points
        found = []
        for one in self.clusterings:
            without: Any = sum(
                np.bincount(one.numbers[rows], added, one.size)
                / (1 - np.bincount(one.numbers[rows], shares, one.size))
                for rows, shares, added in influences
            )
            variance, of_clusters = jackknife_spread(without)
            # The noise of a point's draws came in again with its donors, and with its takers.
            variance = max(variance - 2 * own_noise, variance / 2)
            found.append(sum_of_spreads([Spread(variance, of_clusters), *shared]))
        return found


def _in_space_of_loss(raw: np.ndarray, transform: str) -> tuple[np.ndarray, Any]:
    """Centred (point, class) predictions, and their mean slope on the model's own."""
    centred = raw - np.nanmean(raw, axis=0)
    if transform != "logits":
        return centred, 1.0
    chances = Scale("logits").to_units(raw, exclusive=raw.shape[1] > 1)
    chances = chances - np.nanmean(chances, axis=0)
    return chances, np.nansum(chances * centred) / (np.nansum(centred**2) or 1)
