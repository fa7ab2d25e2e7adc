"""Exact Shapley values of a sum of trees, against a whole background.

Let each subtree stand for its leftmost leaf. A tree is then a constant plus one *term* for each
split: the *step* from its left subtree to its right one, for a row that reaches the right child.

The d distinct units on a term's path each have a *slot*. A row's *mask* F has a bit for each slot
whose conditions it fails. Let g(S) be the share of the background whose mask lies inside a set S
of slots, and w(s) = s! (d - 1 - s)! / d!, which is 0 at -1 and at d. Then::

    A[F] = sum over the S outside F of w(|S| - 1) g(S)
    K[F] = sum over the S outside F of (w(|S| - 1) + w(|S|)) g(S)
    value of a unit = step * (A[F] - K[F with the unit's bit set])

So the background is needed only once, to fill two tables of 2^d numbers for each term. Where those
would be too large, paths are *cut* before they pass some number of units, and end in the mean of
the leaves below. The *remainder* is the forest of what the cut leaves out.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._routes.forest import term_kernels
from patchimp._routes.forest.term_kernels import TERM, RowBatch, Tables, TermRoom, WeightedDonors
from patchimp._routes.forest.trees import PackedTrees

_MOST_SLOTS = 24  # at which one term's tables would take 256 MB
_ENTRY_BYTES = 16  # one float64 in each of the two tables
_ROWS_IN_CACHE = 8192


@dataclass(frozen=True, eq=False)
class Terms:
    """A forest as a sum of terms and a remainder. `terms_of` makes one."""

    trees: PackedTrees
    n_units: int
    most_slots: int  # that a path may have before it is cut
    term_records: np.ndarray  # (term,) of TERM, depth first
    term_values: np.ndarray  # (term, output): each term's step
    remainder: PackedTrees | None  # None if no path was cut

    def tables(self, background: Iterable[np.ndarray]) -> Tables:
        """Return the tables that `values` needs, from the (row, lane) parts of a background.

        ``term_records`` describes each term. A term has an entry for each mask, from its place in
        ``starts`` on. The background's rows are counted by mask, and from the counts come the
        gains and losses whose difference is a unit's share of the term.
        """
        n_masks = 1 << self.term_records["n_slots"].astype(np.intp)
        starts = np.concatenate([[0], np.cumsum(n_masks)])
        counts = np.zeros(starts[-1], np.uint32)
        n_rows = 0
        for lanes in background:
            n_rows += len(lanes)
            for rows in even_slices(len(lanes), _ROWS_IN_CACHE):
                batch = RowBatch.of(lanes[rows].T, self.term_records)
                term_kernels.count_masks(self.trees, self.term_records, starts, batch, counts)
        gains, losses = np.empty((2, len(counts)))
        tables = Tables(starts, gains, losses, np.empty(len(self.term_records), np.uint32))
        term_kernels.fill_tables(
            self.term_records, counts, n_rows, TermRoom.of(self.term_records), tables
        )
        return tables

    def values(self, tables: Tables, lanes: np.ndarray) -> np.ndarray:
        """Return the terms' (unit, row, output) Shapley values for (row, lane) values.

        ``tables`` sums up the background. ``term_records`` describes each term, and ``term_values``
        has the (term, output) amount that it adds for a row that reaches its split's right child.
        """
        n_outputs = self.term_values.shape[1]
        values = np.empty((self.n_units, len(lanes), n_outputs))
        for rows in even_slices(len(lanes), _ROWS_IN_CACHE):
            batch = RowBatch.of(lanes[rows].T, self.term_records)
            for output in range(n_outputs):
                values[:, rows, output] = self._values_by_kernel(
                    term_kernels.add_values, output, tables, batch
                )
        return values

    def weighted_shares(
        self, lanes: np.ndarray, donor_lanes: np.ndarray, donor_weights: np.ndarray
    ) -> np.ndarray:
        """Return the (unit, row, output) weighted sums of some rows' shares against a few donors.

        ``lanes`` is (row, lane), ``donor_lanes`` is (donor, lane) and ``donor_weights`` is
        (unit, donor, output). The donors go through the trees as the last rows of each batch.
        This makes no tables, so it suits only short paths.
        """
        n_outputs = self.term_values.shape[1]
        most_slots = int(self.term_records["n_slots"].max(initial=0))
        n_masks = 1 << most_slots
        values = np.empty((self.n_units, len(lanes), n_outputs))
        for rows in even_slices(len(lanes), _ROWS_IN_CACHE):
            batch = RowBatch.of(np.vstack([lanes[rows], donor_lanes]).T, self.term_records, n_masks)
            for output in range(n_outputs):
                donors = WeightedDonors.of(donor_weights[..., output], most_slots)
                of_batch = self._values_by_kernel(
                    term_kernels.add_weighted_shares, output, donors, batch
                )
                values[:, rows, output] = of_batch[:, : -len(donor_lanes)]
        return values

    def _values_by_kernel(
        self,
        kernel: Callable[..., None],
        output: int,
        background: Tables | WeightedDonors,
        batch: RowBatch,
    ) -> np.ndarray:
        """Return one output's (unit, row) values for a batch, by a kernel that adds them up.

        ``term_records`` describes each term, and its step is what it adds for a row that reaches
        its split's right child.
        """
        steps = self.term_values[:, output].copy()
        is_tree_needed = np.zeros(len(self.trees.roots), bool)  # A booster's tree has one output.
        is_tree_needed[self.term_records["tree"][steps != 0]] = True
        values = np.zeros((self.n_units, batch.lanes.shape[1]))
        kernel(self.trees, self.term_records, steps, is_tree_needed, background, batch, values)
        return values


def terms_of(
    trees: PackedTrees,
    unit_of_lane: np.ndarray,
    n_units: int,
    to_output_changes: Callable[[np.ndarray], np.ndarray],
    table_bytes: int,
    most_slots: int | None,
) -> Terms:
    """Write a forest as terms, with its paths cut at ``most_slots``, or sooner if tables need it.

    ``to_output_changes`` turns (term, sum) changes in the sums of leaves into (term, output)
    changes. A subtree stands for its leftmost leaf, and a term's step is its split's right subtree
    less its left. A path that is cut ends in the mean of the leaves below.
    """
    children = _children_past_chains(trees)  # (split, side)
    all_terms = _list_terms(trees, children, unit_of_lane, n_units)
    kept_slots = _most_slots_within(all_terms, table_bytes)
    if most_slots is not None:
        kept_slots = min(kept_slots, most_slots)
    is_kept = all_terms["n_slots"] <= kept_slots
    kept_terms = all_terms[is_kept]
    kept_by_depth = _splits_by_depth(kept_terms)

    # What each node is worth if a path ends there, as (node, output of one tree).
    n_splits, outputs_per_tree = len(trees.splits), trees.leaves.shape[1]
    end_values = np.concatenate([np.zeros((n_splits, outputs_per_tree)), trees.leaves])
    remainder = None
    if not is_kept.all():
        cut_by_depth = _splits_by_depth(all_terms[~is_kept])
        _fill_in_means(end_values, children, cut_by_depth)
        remainder = _remainder(trees, children, end_values, kept_by_depth, cut_by_depth)

    leftmost_values = end_values.copy()
    for splits in reversed(kept_by_depth):
        leftmost_values[splits] = leftmost_values[children[splits, 0]]
    left, right = children[kept_terms["split"]].T
    steps_of_sums = np.zeros((len(kept_terms), trees.n_sums))
    sum_positions = trees.first_outputs[kept_terms["tree"], None] + np.arange(outputs_per_tree)
    np.put_along_axis(
        steps_of_sums, sum_positions, leftmost_values[right] - leftmost_values[left], axis=1
    )
    steps = np.ascontiguousarray(to_output_changes(steps_of_sums), float)
    return Terms(trees, n_units, kept_slots, kept_terms, steps, remainder)


def _children_past_chains(trees: PackedTrees) -> np.ndarray:
    """Return the (split, side) children, with each split on categories as one split again.

    Such a split is packed as a chain of thresholds, whose first link then stands for it all.
    """
    links_children = trees.splits["children"]
    children = links_children.copy()
    # A chain's first link leads to the right child, and its second link to the left one.
    chained = np.flatnonzero(trees.is_chained)
    right_children, second_links = links_children[chained].T
    children[chained, 0] = links_children[second_links, 0]
    children[chained, 1] = right_children
    return children


def _list_terms(
    trees: PackedTrees, children: np.ndarray, unit_of_lane: np.ndarray, n_units: int
) -> np.ndarray:
    """Return a record of every split's term, depth first, from its (split, side) children."""
    unit_of_split = unit_of_lane[trees.splits["lane"]].astype(np.uint32)
    terms = np.empty(len(children), TERM)
    stack_room = np.empty(len(children) + 1, TERM)  # far more than is ever touched
    unit_of_slot = np.empty(n_units, np.uint32)
    n_terms = term_kernels.list_terms(
        trees.roots, children, unit_of_split, stack_room, unit_of_slot, terms
    )
    return terms[:n_terms]


def _most_slots_within(terms: np.ndarray, table_bytes: int) -> int:
    """Return the largest number of slots up to which the terms' tables fit in so many bytes."""
    slot_counts = np.arange(_MOST_SLOTS + 1)
    term_count_by_slots = np.bincount(terms["n_slots"], minlength=len(slot_counts))[slot_counts]
    bytes_up_to = _ENTRY_BYTES * np.cumsum(term_count_by_slots * 2**slot_counts)
    return int(slot_counts[bytes_up_to <= table_bytes].max())


def _splits_by_depth(terms: np.ndarray) -> list[np.ndarray]:
    """List an array of the terms' split numbers for each depth, from the roots down."""
    by_depth = terms[np.argsort(terms["depth"], kind="stable")]
    return np.split(by_depth["split"], np.cumsum(np.bincount(terms["depth"]))[:-1])


def _fill_in_means(
    values: np.ndarray, children: np.ndarray, splits_by_depth: list[np.ndarray]
) -> None:
    """Give each of these splits, in the (node, output) values, the mean of the leaves below it."""
    leaf_counts = np.ones((len(values), 1))
    for splits in reversed(splits_by_depth):
        left, right = children[splits].T
        leaf_counts[splits] = leaf_counts[left] + leaf_counts[right]
        total = leaf_counts[left] * values[left] + leaf_counts[right] * values[right]
        values[splits] = total / leaf_counts[splits]


def _remainder(
    trees: PackedTrees,
    children: np.ndarray,
    end_values: np.ndarray,
    kept_by_depth: list[np.ndarray],
    cut_by_depth: list[np.ndarray],
) -> PackedTrees:
    """Return the forest of what cutting leaves out: each leaf less the value at its path's cut.

    ``end_values`` has the (node, output) value of a path that ends at each node, and
    ``children`` is (split, side). The two lists have the splits that are kept and cut at each
    depth, from the roots down. A split on categories is a chain of links, all of which are kept.
    """
    n_splits = len(trees.splits)
    cut_values = end_values.copy()
    is_needed = np.zeros(len(end_values), bool)  # whether a node is below a cut, or leads to one
    for splits in cut_by_depth:
        cut_values[children[splits]] = cut_values[splits, None]
        is_needed[splits] = is_needed[children[splits]] = True
    for splits in reversed(kept_by_depth):
        is_needed[splits] = is_needed[children[splits]].any(axis=1)
    further_links = trees.splits["children"][trees.is_chained, 1]
    is_needed[further_links] = True

    # A subtree with no cut leaves nothing out, so it becomes one new leaf of zeros.
    zero_leaf = len(end_values)
    leaves = np.pad(trees.leaves - cut_values[n_splits:], ((0, 1), (0, 0)))
    pruned_splits = trees.splits.copy()
    pruned_splits["children"] = np.where(
        is_needed[pruned_splits["children"]], pruned_splits["children"], zero_leaf
    )
    roots = np.where(is_needed[trees.roots], trees.roots, np.uint32(zero_leaf))
    return trees._replace(splits=pruned_splits, leaves=leaves, roots=roots)
