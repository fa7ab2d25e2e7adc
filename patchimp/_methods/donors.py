"""Choose a donor for each scored row in each draw.

The rows of a stratum (a block or class) stand in a random ring, and a draw takes the row a fixed
step on. A stretch of the ring then holds nearly all of its own donors, for every draw.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.strata import Within, locations, strata

MOST_PAIRS = 200_000_000  # of draw and scored point; each takes 8 bytes on every worker
_MOST_ALONE = 0.2


class Donors(NamedTuple):
    """Positions in the store. A row that is alone is its own donor."""

    rows: np.ndarray  # in ring order
    donors: np.ndarray  # (draw, row)

    @property
    def n_alone(self) -> int:
        return int((self.donors == self.rows).all(axis=0).sum()) if len(self.donors) else 0

    @classmethod
    def none(cls, rows: np.ndarray) -> "Donors":
        return cls(rows, np.empty((0, len(rows)), np.intp))


def check_pairs(draws: int, points: int) -> None:
    if draws * points > MOST_PAIRS:
        raise PatchimpError(
            f"{draws:,} draws of {points:,} points are beyond the limit of "
            f"{MOST_PAIRS:,} pairs. So many points need only a few draws."
        )


def draw_donors(
    store: xr.Dataset, rows: np.ndarray, draws: int, seed: int, within: Within = None
) -> Donors:
    """Donors for these rows from among themselves, with a word if many have none."""
    check_pairs(draws, len(rows))
    labels = store.variables["point"].values
    found = _draw(rows, labels, strata(store, within), locations(store), draws, seed)
    if found.n_alone > _MOST_ALONE * len(rows):
        count = f"{len(rows):,} scored points are alone"
        cause = "with no donor at another location in their block or class"
        remedy = (
            "Use larger blocks or broader classes."
            if within is not None
            else "Score points from more locations."
        )
        if found.n_alone == len(rows):
            raise PatchimpError(f"All {count}, {cause}. {remedy}")
        warn(
            f"{found.n_alone:,} of the {count}, {cause}. They keep their values, which shrinks "
            f"importances. {remedy}"
        )
    return found


def _draw(
    rows: np.ndarray,
    labels: np.ndarray,
    strata: np.ndarray,
    locations: np.ndarray,
    draws: int,
    seed: int,
) -> Donors:
    """Draw for these rows of a store, given the label, stratum and location of all its points."""
    rows = rows[np.argsort(labels[rows], kind="stable")]  # so the store's order does not matter
    stratum, site = _renumbered(strata[rows], locations[rows])
    alone = (strata[rows] < 0) | _surplus(stratum, site, seed)
    ringed = rows[~alone]
    if not ringed.size:
        return Donors(rows, np.tile(rows, (draws, 1)))
    if alone.any():
        stratum, site = _renumbered(strata[ringed], locations[ringed])

    size, crowd = np.bincount(stratum), _largest_site(stratum, site)
    # A location's rows are adjacent, so steps from `crowd` to `size - crowd` never land on it.
    steps_in_ring = size // crowd - 1
    in_order = np.sort(stratum)
    start = (np.cumsum(size) - size)[in_order]
    place = np.arange(len(ringed)) - start

    first_ring = _ring(stratum, site, seed, 0)
    ring, number = first_ring.copy(), np.zeros_like(size)
    donors = np.empty((draws, len(ringed)), np.intp)
    for draw in range(draws):
        wanted, step = np.divmod(draw, steps_in_ring)
        for fresh in np.unique(wanted[wanted != number]):
            members = (wanted == fresh) & (number != fresh)
            ring[members[in_order]] = _ring(stratum, site, seed, fresh, members[stratum])
        number = wanted
        ahead = (place + ((step + 1) * crowd)[in_order]) % size[in_order]
        donors[draw, ring] = ringed[ring[start + ahead]]

    own = rows[alone]
    return Donors(
        np.concatenate([ringed[first_ring], own]),
        np.hstack([donors[:, first_ring], np.tile(own, (draws, 1))]),
    )


def _renumbered(strata: np.ndarray, locations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Strata and sites (a location within a stratum), numbered by first appearance."""
    stratum = pd.factorize(strata)[0]
    return stratum, pd.factorize(stratum * len(strata) + pd.factorize(locations)[0])[0]


def _largest_site(stratum: np.ndarray, site: np.ndarray) -> np.ndarray:
    largest = np.zeros(stratum.max() + 1, np.intp)
    np.maximum.at(largest, stratum, np.bincount(site)[site])
    return largest


def _surplus(stratum: np.ndarray, site: np.ndarray, seed: int) -> np.ndarray:
    """Rows of a site that holds over half its stratum, beyond those that can find a donor."""
    excess = 2 * np.bincount(site)[site] - np.bincount(stratum)[stratum]
    crowded = np.flatnonzero(excess > 0)
    crowded = np.random.default_rng([seed, 0]).permutation(crowded)
    crowded = crowded[np.argsort(site[crowded], kind="stable")]
    rank_in_site = np.arange(len(crowded)) - np.searchsorted(site[crowded], site[crowded])
    surplus = np.zeros(len(site), bool)
    surplus[crowded] = rank_in_site < excess[crowded]
    return surplus


def _ring(
    stratum: np.ndarray, site: np.ndarray, seed: int, number: int, members: np.ndarray | None = None
) -> np.ndarray:
    """Order rows by stratum, with the sites shuffled and the rows shuffled inside each site."""
    random = np.random.default_rng([seed, 1, number])
    # Without the inner shuffle, profiles sorted by depth would donate the same depth.
    rows = random.permutation(len(site))
    site_rank = random.permutation(site.max() + 1)
    if members is not None:
        rows = rows[members[rows]]
    key = stratum[rows] * len(site_rank) + site_rank[site[rows]]
    # Keys tie only within a site, and a stable sort takes several times as long.
    return rows[np.argsort(key, stable=len(site_rank) < len(site))]


def given_donors(given: Any, rows: np.ndarray, scored: np.ndarray, labels: np.ndarray) -> Donors:
    """The caller's own donors for these rows, of the ``scored`` rows of all models."""
    if isinstance(given, xr.DataArray) and "point" in given.coords:
        covered = given["point"].values
    elif np.shape(given)[1] in (len(scored), len(labels)):
        covered = labels if np.shape(given)[1] == len(labels) else labels[scored]
    else:
        raise PatchimpError(
            f"`donors` has {np.shape(given)[1]:,} columns, but {len(scored):,} rows are scored. "
            "Give it one column for each, in the data's order."
        )
    columns = pd.Index(covered).get_indexer(pd.Index(labels[rows]))
    if (columns < 0).any():
        raise PatchimpError(
            f"`donors` lacks the scored points {listing(labels[rows][columns < 0])}. Add them."
        )
    chosen = np.asarray(given)[:, columns]
    positions = pd.Index(labels).get_indexer(pd.Index(chosen.ravel())).reshape(chosen.shape)
    if (positions < 0).any():
        raise PatchimpError(
            f"`donors` holds {listing(np.unique(chosen[positions < 0]))}, which are not `point` "
            "labels of the data. Use labels, not positions."
        )
    return Donors(rows, positions)
