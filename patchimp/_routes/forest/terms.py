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
    listed: np.ndarray  # (term,) of TERM, depth first
    steps: np.ndarray  # (term, output)
    remainder: PackedTrees | None  # None if no path was cut

    def tables(self, background: Iterable[np.ndarray]) -> Tables:
        """Return the tables that `values` needs, from the (row, lane) parts of a background."""
        n_masks = 1 << self.listed["n_slots"].astype(np.intp)
        starts = np.concatenate([[0], np.cumsum(n_masks)])
        counts = np.zeros(starts[-1], np.uint32)
        n_rows = 0
        for lanes in background:
            n_rows += len(lanes)
            for rows in even_slices(len(lanes), _ROWS_IN_CACHE):
                batch = RowBatch.of(lanes[rows].T, self.listed)
                term_kernels.count_masks(self.trees, self.listed, starts, batch, counts)
        gains, losses = np.empty((2, len(counts)))
        tables = Tables(starts, gains, losses, np.empty(len(self.listed), np.uint32))
        term_kernels.fill_tables(self.listed, counts, n_rows, TermRoom.of(self.listed), tables)
        return tables

    def values(self, tables: Tables, lanes: np.ndarray) -> np.ndarray:
        """Return the terms' (unit, row, output) Shapley values for (row, lane) values."""
        n_outputs = self.steps.shape[1]
        values = np.empty((self.n_units, len(lanes), n_outputs))
        for rows in even_slices(len(lanes), _ROWS_IN_CACHE):
            batch = RowBatch.of(lanes[rows].T, self.listed)
            for output in range(n_outputs):
                values[:, rows, output] = self._run(term_kernels.add_values, output, tables, batch)
        return values

    def values_by_unit_weights(
        self, background: np.ndarray, unit_weights: np.ndarray, lanes: np.ndarray
    ) -> np.ndarray:
        """Return the (unit, row, output) weighted sums of some rows' shares against a few others.

        ``lanes`` and ``background`` are (row, lane), and ``unit_weights`` is (unit, row of the
        background, output). This makes no tables, so it suits only short paths.
        """
        n_outputs, most_slots = self.steps.shape[1], int(self.listed["n_slots"].max(initial=0))
        n_masks = 1 << most_slots
        values = np.empty((self.n_units, len(lanes), n_outputs))
        for rows in even_slices(len(lanes), _ROWS_IN_CACHE):
            batch = RowBatch.of(np.vstack([lanes[rows], background]).T, self.listed, n_masks)
            for output in range(n_outputs):
                donors = WeightedDonors.of(unit_weights[..., output], most_slots)
                of_batch = self._run(term_kernels.add_weighted_shares, output, donors, batch)
                values[:, rows, output] = of_batch[:, : -len(background)]
        return values

    def _run(
        self,
        kernel: Callable[..., None],
        output: int,
        background: Tables | WeightedDonors,
        batch: RowBatch,
    ) -> np.ndarray:
        """Return one output's (unit, row) values for a batch, by a kernel that adds them up."""
        steps = self.steps[:, output].copy()
        is_tree_needed = np.zeros(len(self.trees.roots), bool)  # A booster's tree has one output.
        is_tree_needed[self.listed["tree"][steps != 0]] = True
        values = np.zeros((self.n_units, batch.lanes.shape[1]))
        kernel(self.trees, self.listed, steps, is_tree_needed, background, batch, values)
        return values


def terms_of(
    trees: PackedTrees,
    unit_of_lane: np.ndarray,
    n_units: int,
    in_outputs: Callable[[np.ndarray], np.ndarray],
    table_bytes: int,
    most_slots: int | None,
) -> Terms:
    """Write a forest as terms, with its paths cut at ``most_slots``, or sooner if tables need it.

    ``in_outputs`` turns (term, sum) changes in the sums of leaves into (term, output) changes.
    """
    children = _children_past_chains(trees)
    all_terms = _list_terms(trees, children, unit_of_lane, n_units)
    kept_slots = _most_slots_within(all_terms, table_bytes)
    if most_slots is not None:
        kept_slots = min(kept_slots, most_slots)
    is_kept = all_terms["n_slots"] <= kept_slots
    kept_terms = all_terms[is_kept]
    kept_levels = _splits_by_depth(kept_terms)

    # What each node is worth if a path ends there, as (node, output of one tree).
    n_splits, outputs_per_tree = len(trees.splits), trees.leaves.shape[1]
    end_values = np.concatenate([np.zeros((n_splits, outputs_per_tree)), trees.leaves])
    remainder = None
    if not is_kept.all():
        cut_levels = _splits_by_depth(all_terms[~is_kept])
        _fill_in_means(end_values, children, cut_levels)
        remainder = _remainder(trees, children, end_values, kept_levels, cut_levels)

    leftmost_values = end_values.copy()
    for splits in reversed(kept_levels):
        leftmost_values[splits] = leftmost_values[children[splits, 0]]
    left, right = children[kept_terms["split"]].T
    steps_of_sums = np.zeros((len(kept_terms), trees.n_sums))
    sums_of_term = trees.first_outputs[kept_terms["tree"], None] + np.arange(outputs_per_tree)
    np.put_along_axis(
        steps_of_sums, sums_of_term, leftmost_values[right] - leftmost_values[left], 1
    )
    steps = np.ascontiguousarray(in_outputs(steps_of_sums), float)
    return Terms(trees, n_units, kept_slots, kept_terms, steps, remainder)


def _children_past_chains(trees: PackedTrees) -> np.ndarray:
    """Return the (split, side) children, where a chain's first link stands for the whole chain."""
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
    """Return the term of every split, depth first."""
    unit_of_split = unit_of_lane[trees.splits["lane"]].astype(np.uint32)
    terms = np.empty(len(children), TERM)
    waiting = np.empty(len(children) + 1, TERM)  # far more than is ever touched
    unit_of_slot = np.empty(n_units, np.uint32)
    n_terms = term_kernels.list_terms(
        trees.roots, children, unit_of_split, waiting, unit_of_slot, terms
    )
    return terms[:n_terms]


def _most_slots_within(terms: np.ndarray, table_bytes: int) -> int:
    """Return the largest number of slots up to which the terms' tables fit in so many bytes."""
    slot_counts = np.arange(_MOST_SLOTS + 1)
    terms_by_slots = np.bincount(terms["n_slots"], minlength=len(slot_counts))[slot_counts]
    bytes_up_to = _ENTRY_BYTES * np.cumsum(terms_by_slots * 2**slot_counts)
    return int(slot_counts[bytes_up_to <= table_bytes].max())


def _splits_by_depth(terms: np.ndarray) -> list[np.ndarray]:
    """List the terms' splits at each depth, from the roots down."""
    by_depth = terms[np.argsort(terms["depth"], kind="stable")]
    return np.split(by_depth["split"], np.cumsum(np.bincount(terms["depth"]))[:-1])


def _fill_in_means(values: np.ndarray, children: np.ndarray, levels: list[np.ndarray]) -> None:
    """Give each split of these levels the mean of the (node, output) values of its leaves."""
    leaf_counts = np.ones((len(values), 1))
    for splits in reversed(levels):
        left, right = children[splits].T
        leaf_counts[splits] = leaf_counts[left] + leaf_counts[right]
        total = leaf_counts[left] * values[left] + leaf_counts[right] * values[right]
        values[splits] = total / leaf_counts[splits]


def _remainder(
    trees: PackedTrees,
    children: np.ndarray,
    end_values: np.ndarray,
    kept_levels: list[np.ndarray],
    cut_levels: list[np.ndarray],
) -> PackedTrees:
    """Return the forest of each leaf's value less the (node, output) value where its path ends."""
    n_splits = len(trees.splits)
    cut_values = end_values.copy()
    is_needed = np.zeros(len(end_values), bool)  # whether a node is below a cut, or leads to one
    for splits in cut_levels:
        cut_values[children[splits]] = cut_values[splits, None]
        is_needed[splits] = is_needed[children[splits]] = True
    for splits in reversed(kept_levels):
        is_needed[splits] = is_needed[children[splits]].any(axis=1)
    further_links = trees.splits["children"][trees.is_chained, 1]
    is_needed[further_links] = True

    # A subtree with no cut leaves nothing out, so it becomes one new leaf of zeros.
    zero_leaf = len(end_values)
    leaves = np.pad(trees.leaves - cut_values[n_splits:], ((0, 1), (0, 0)))
    pruned = trees.splits.copy()
    pruned["children"] = np.where(is_needed[pruned["children"]], pruned["children"], zero_leaf)
    roots = np.where(is_needed[trees.roots], trees.roots, np.uint32(zero_leaf))
    return trees._replace(splits=pruned, leaves=leaves, roots=roots)
