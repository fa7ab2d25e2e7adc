"""Choose a donor for each scored row in each draw.

The rows of a stratum (a block or a class) stand in a random cycle, and a draw takes the row a
fixed step on. A stretch of the cycle then holds nearly all of its own donors, for every draw.
A site is a location within a stratum, and no row takes from its own site.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.strata import Within, locations, strata
from patchimp._core.streams import Stream, generator

MOST_PAIRS = 200_000_000  # of draw and scored point; each takes 8 bytes on every worker
_LARGEST_SHARE_ALONE = 0.2  # of the rows, before a warning


class Donors(NamedTuple):
    """Some rows and their donors, as positions in the store. A row that is alone is its own."""

    rows: np.ndarray  # in the order of their cycle
    donors: np.ndarray  # (draw, row)

    @classmethod
    def none(cls, rows: np.ndarray) -> "Donors":
        """Make the donors of a method that needs none."""
        return cls(rows, np.empty((0, len(rows)), np.intp))

    @property
    def n_alone(self) -> int:
        """How many rows are their own donor in every draw."""
        if not len(self.donors):
            return 0
        return int((self.donors == self.rows).all(axis=0).sum())

    def of(self, chosen_rows: np.ndarray) -> "Donors":
        """Return the donors of just these rows, still in the order of the cycle."""
        if len(chosen_rows) == len(self.rows):
            return self
        is_chosen = np.isin(self.rows, chosen_rows)
        return Donors(self.rows[is_chosen], self.donors[:, is_chosen])


def check_pairs(draws: int, points: int) -> None:
    """Refuse more pairs of row and donor than every worker can hold."""
    if draws * points > MOST_PAIRS:
        raise PatchimpError(
            f"{draws:,} draws of {points:,} points are beyond the limit of "
            f"{MOST_PAIRS:,} pairs. So many points need only a few draws."
        )


def draw_donors(
    store: xr.Dataset, rows: np.ndarray, draws: int, seed: int, within: Within = None
) -> Donors:
    """Draw donors for these rows from among themselves, and warn if many have none."""
    check_pairs(draws, len(rows))
    labels = store.variables["point"].values
    drawn = _draw(rows, labels, strata(store, within), locations(store), draws, seed)
    if drawn.n_alone <= _LARGEST_SHARE_ALONE * len(rows):
        return drawn

    count_phrase = f"{len(rows):,} scored points are alone"
    cause = "with no donor at another location in their block or class"
    if within is None:
        remedy = "Score points from more locations."
    else:
        remedy = "Use larger blocks or broader classes."
    if drawn.n_alone == len(rows):
        raise PatchimpError(f"All {count_phrase}, {cause}. {remedy}")
    warn(
        f"{drawn.n_alone:,} of the {count_phrase}, {cause}. They keep their values, which shrinks "
        f"importances. {remedy}"
    )
    return drawn


def _draw(
    rows: np.ndarray,
    labels: np.ndarray,
    store_strata: np.ndarray,
    store_locations: np.ndarray,
    draws: int,
    seed: int,
) -> Donors:
    """Draw for these rows of a store, given the label, stratum and location of all its rows.

    A negative stratum means none. Such rows, and any that find no donor, are their own donors.
    """
    rows = rows[np.argsort(labels[rows], kind="stable")]  # so the store's order does not matter
    stratum, site = _number_strata_and_sites(store_strata[rows], store_locations[rows])
    is_alone = (store_strata[rows] < 0) | _is_surplus(stratum, site, seed)
    paired_rows, lone_rows = rows[~is_alone], rows[is_alone]
    if not paired_rows.size:
        return Donors(rows, np.tile(rows, (draws, 1)))
    if lone_rows.size:
        stratum, site = _number_strata_and_sites(
            store_strata[paired_rows], store_locations[paired_rows]
        )
    first_cycle, donor_numbers = _step_along_cycles(stratum, site, draws, seed)
    return Donors(
        np.concatenate([paired_rows[first_cycle], lone_rows]),
        np.hstack([paired_rows[donor_numbers[:, first_cycle]], np.tile(lone_rows, (draws, 1))]),
    )


def _step_along_cycles(
    stratum: np.ndarray, site: np.ndarray, draws: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first cycle as a (row,) order, and the (draw, row) number of each row's donor.

    Both hold positions in ``stratum`` and ``site``, which give each row's. A stratum that runs out
    of steps starts a fresh cycle.
    """
    stratum_size = np.bincount(stratum)
    # A site's rows are adjacent, so a step of a whole number of the largest site never lands on it.
    step_size = np.zeros_like(stratum_size)
    np.maximum.at(step_size, stratum, np.bincount(site)[site])
    steps_in_cycle = stratum_size // step_size - 1

    # The strata's cycles lie end to end in one array. These describe each position in it.
    stratum_at_position = np.sort(stratum)
    start_of_stratum = (np.cumsum(stratum_size) - stratum_size)[stratum_at_position]
    place_in_cycle = np.arange(len(stratum)) - start_of_stratum

    first_cycle = _shuffled_cycle(stratum, site, seed, 0)
    cycle, cycle_numbers = first_cycle.copy(), np.zeros_like(stratum_size)
    donor_numbers = np.empty((draws, len(stratum)), np.intp)
    for draw in range(draws):
        due_cycle_numbers, steps_taken = np.divmod(draw, steps_in_cycle)
        for cycle_number in np.unique(due_cycle_numbers[due_cycle_numbers != cycle_numbers]):
            starts_afresh = (due_cycle_numbers == cycle_number) & (cycle_numbers != cycle_number)
            fresh_cycle = _shuffled_cycle(stratum, site, seed, cycle_number, starts_afresh[stratum])
            cycle[starts_afresh[stratum_at_position]] = fresh_cycle
        cycle_numbers = due_cycle_numbers
        distance = ((steps_taken + 1) * step_size)[stratum_at_position]
        donor_place = (place_in_cycle + distance) % stratum_size[stratum_at_position]
        donor_numbers[draw, cycle] = cycle[start_of_stratum + donor_place]
    return first_cycle, donor_numbers


def _number_strata_and_sites(
    row_strata: np.ndarray, row_locations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Number each row's stratum and site from 0, in the order in which they first appear."""
    stratum = pd.factorize(row_strata)[0]
    location = pd.factorize(row_locations)[0]
    site = pd.factorize(stratum * len(stratum) + location)[0]
    return stratum, site


def _is_surplus(stratum: np.ndarray, site: np.ndarray, seed: int) -> np.ndarray:
    """Mark the rows that can find no donor, as their site holds over half of its stratum.

    Which of such a site's rows are left over is chosen at random. ``stratum`` and ``site`` give
    each row's.
    """
    rows_at_site, rows_in_stratum = np.bincount(site)[site], np.bincount(stratum)[stratum]
    excess = rows_at_site - (rows_in_stratum - rows_at_site)
    crowded_rows = generator(seed, Stream.ROWS_LEFT_ALONE).permutation(np.flatnonzero(excess > 0))
    crowded_rows = crowded_rows[np.argsort(site[crowded_rows], kind="stable")]
    rank_in_site = np.arange(len(crowded_rows)) - np.searchsorted(
        site[crowded_rows], site[crowded_rows]
    )
    is_surplus = np.zeros(len(site), bool)
    is_surplus[crowded_rows] = rank_in_site < excess[crowded_rows]
    return is_surplus


def _shuffled_cycle(
    stratum: np.ndarray,
    site: np.ndarray,
    seed: int,
    cycle_number: int,
    is_wanted: np.ndarray | None = None,
) -> np.ndarray:
    """Order the rows by stratum, with the sites shuffled and the rows shuffled inside each site.

    ``stratum`` and ``site`` give each row's, and the result holds positions in them. With the mask
    ``is_wanted``, only those rows are returned.
    """
    random = generator(seed, Stream.DONOR_CYCLES, cycle_number)
    # Without the inner shuffle, profiles sorted by depth would donate the same depth.
    rows = random.permutation(len(site))
    site_rank = random.permutation(site.max() + 1)
    if is_wanted is not None:
        rows = rows[is_wanted[rows]]
    sort_key = stratum[rows] * len(site_rank) + site_rank[site[rows]]
    # Keys tie only within a site, and a stable sort takes several times as long.
    has_ties = len(site_rank) < len(site)
    return rows[np.argsort(sort_key, stable=has_ties)]


def given_donors(
    donor_labels: np.ndarray | xr.DataArray,
    rows: np.ndarray,
    scored_rows: np.ndarray,
    labels: np.ndarray,
) -> Donors:
    """Find the user's own donors for these rows, from their (draw, point) `point` labels.

    ``scored_rows`` are those of all the models, and ``labels`` those of all the store's rows.
    """
    column_count = np.shape(donor_labels)[1]
    if isinstance(donor_labels, xr.DataArray) and "point" in donor_labels.coords:
        column_labels = donor_labels["point"].values
    elif column_count == len(labels):
        column_labels = labels
    elif column_count == len(scored_rows):
        column_labels = labels[scored_rows]
    else:
        raise PatchimpError(
            f"`donors` has {column_count:,} columns, but {len(scored_rows):,} rows are scored. "
            "Give it one column for each, in the data's order."
        )
    columns = pd.Index(column_labels).get_indexer(pd.Index(labels[rows]))
    if (columns < 0).any():
        raise PatchimpError(
            f"`donors` lacks the scored points {listing(labels[rows][columns < 0])}. Add them."
        )
    given_labels = np.asarray(donor_labels)[:, columns]  # (draw, row) labels
    donor_rows = (
        pd.Index(labels).get_indexer(pd.Index(given_labels.ravel())).reshape(given_labels.shape)
    )
    if (donor_rows < 0).any():
        unknown_labels = np.unique(given_labels[donor_rows < 0])
        raise PatchimpError(
            f"`donors` holds {listing(unknown_labels)}, which are not `point` "
            "labels of the data. Use labels, not positions."
        )
    return Donors(rows, donor_rows)
