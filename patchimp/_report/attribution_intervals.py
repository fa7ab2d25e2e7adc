"""Intervals for a ranking of Shapley values: a linearised jackknife over clusters of points.

A point counts twice: by its own term, and as part of the background that all values are measured
from. docs/methods.md gives the coverage.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.errors import PatchimpError
from patchimp._core.strata import Within
from patchimp._metrics.scale import Scale
from patchimp._report.attribution import Terms
from patchimp._report.clusters import Clusters, too_few
from patchimp._report.margins import Deletions, check_held_out, degrees_of_freedom
from patchimp._report.points import is_whole
from patchimp._report.selection import names


def designs(
    results: Sequence[xr.Dataset], masks: Sequence[np.ndarray], clusters: Within, combine: str
) -> Deletions:
    """For each set of points, with each feature's terms."""
    sources = [_Source(result, combine) for result in results]
    known = Clusters(results[0], clusters)
    found = [_Design(sources, mask, known) for mask in masks]
    return [own if own.is_possible else None for own in found], zip(*sources, strict=True)


class _Source:
    """One result's terms, and how a move of the background changes them."""

    def __init__(self, result: xr.Dataset, combine: str) -> None:
        if not is_whole(result):
            raise PatchimpError(
                "An interval needs all the points that the values were measured from, each once. "
                "Pass the whole result, and choose the points with `by`, as in "
                "by=result['x'] < 500."
            )
        self.terms = Terms(result, combine)
        self.backgrounds = [np.flatnonzero(own) for own in self.terms.scored]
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

    def __iter__(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Each feature's (model, draw, point) terms, its values, and their signs as reported."""
        for terms, values in self.terms:
            signs = np.sign(values)
            if self.terms.is_pooled:
                terms = self.terms.pooled(terms, values)
                signs[:] = np.sign(self.terms.mean_of_models(values))
            yield terms.sum(axis=-1), values, signs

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
            added = values[model, background] @ (shares @ signs[model, rows])
        else:
            own, centred = values[model] * self.slopes[model], self.centred[model]
            added = own[background] @ (shares @ centred[rows])
            added += centred[background] @ (shares @ own[rows])
        return -added / len(background)


class _Design:
    """The deletions behind one interval."""

    def __init__(self, sources: Sequence[_Source], mask: np.ndarray, known: Clusters) -> None:
        self.sources = sources
        self.sets = [source.terms.sets(mask, source.terms.is_pooled) for source in sources]
        used = np.any([source.terms.scored.any(axis=0) for source in sources], axis=0)
        finest = known.finest(used)
        self.is_possible = all(self.sets) and self._allows(finest.numbers)
        self.clusterings = [finest, *known.spatial(used, self._allows)] if self.is_possible else []

    def _allows(self, numbers: np.ndarray) -> bool:
        return all(np.ptp(numbers[rows]) > 0 for own in self.sets for _, rows, _ in own)

    def doubt(self) -> str | None:
        """A warning, if the points lie in few of the finest clusters."""
        rows = np.unique(np.concatenate([rows for _, rows, _ in self.sets[0]]))
        weights = self.sources[0].terms.weights.max(axis=0)
        return too_few(self.clusterings[0].numbers[rows], weights[rows], None)

    def spread(self, read: Sequence[tuple[np.ndarray, ...]]) -> list[tuple[float, float]]:
        """A feature's variance and degrees of freedom, under each clustering."""
        influences = []  # each is some rows, their shares, and what they add
        by_draws: dict[int, np.ndarray] = {}  # results may share their draws, and so their noise
        for sign, source, sets, (terms, values, signs) in zip(
            (1, -1), self.sources, self.sets, read, strict=False
        ):
            factor = sign / len(sets)
            deviations = by_draws.setdefault(terms.shape[1], np.zeros(terms.shape[1:]))
            for number, rows, shares in sets:
                mean = terms[number].take(rows, axis=1).mean(axis=0)
                influences.append((rows, shares, factor * shares * (mean - mean @ shares)))
                for model, theirs, parts in _members(source.terms, number, rows, shares):
                    own = terms[number].take(theirs, axis=1)
                    own = parts * (own - own.mean(axis=0))
                    deviations[:, theirs] += factor * own
                    added = source.as_background(model, theirs, parts, values, signs)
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
            shared.append((max(of_all - of_points, 0), freedom))
            own_noise += of_points
        found = []
        for one in self.clusterings:
            without: Any = sum(
                np.bincount(one.numbers[rows], added, one.size)
                / (1 - np.bincount(one.numbers[rows], shares, one.size))
                for rows, shares, added in influences
            )
            variance = (one.size - 1) * without.var()
            # The noise of a point's draws came in again with its donors, and with its takers.
            variance = max(variance - 2 * own_noise, variance / 2)
            found.append(_sum_of([(variance, degrees_of_freedom(without)), *shared]))
        return found


def _members(
    terms: Terms, number: int, rows: np.ndarray, shares: np.ndarray
) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """The models behind a set of terms, each with its rows and its part of their shares."""
    if not terms.is_pooled:
        return [(number, rows, shares)]
    scored, shares = terms.scored[:, rows], shares * terms.votes[:, rows]
    return [(n, rows[own], shares[n, own]) for n, own in enumerate(scored) if own.any()]


def _sum_of(parts: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Of independent variances, with Satterthwaite's degrees of freedom."""
    variances, freedom = np.transpose(parts)
    total = variances.sum()
    return total, 1 / (np.square(variances / total) / freedom).sum() if total else freedom[0]


def _in_space_of_loss(raw: np.ndarray, transform: str) -> tuple[np.ndarray, Any]:
    """Centred (point, class) predictions, and their mean slope on the model's own."""
    centred = raw - np.nanmean(raw, axis=0)
    if transform != "logits":
        return centred, 1.0
    chances = Scale("logits").to_units(raw, exclusive=raw.shape[1] > 1)
    chances = chances - np.nanmean(chances, axis=0)
    return chances, np.nansum(chances * centred) / (np.nansum(centred**2) or 1)
