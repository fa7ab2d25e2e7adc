"""The compiled sums of leaves, for rows as they are and with each swap made.

A swap changes a tree's answer for a row only from a split on the row's path that tests a swapped
column and sends the donor the other way. The path from there to a leaf is a *detour*. Each detour
is followed once for all the draws that take it, which are kept as the bits of one byte.
"""

from typing import NamedTuple

import numpy as np
from numba import uintp

from patchimp._core.arrays import even_slices
from patchimp._routes.forest.compiling import child, kernel, kernel_step
from patchimp._routes.forest.trees import PackedTrees

# A row on its way down with one swap made. `draws` has a bit for each draw that came this way.
DETOUR = np.dtype([("node", "u4"), ("swap", "u2"), ("row", "u1"), ("draws", "u1")], align=True)
MAX_ROWS = 256  # in a batch, as a detour's row is one byte
MAX_DRAWS = 8  # in a batch, as a detour's draws are the bits of one byte


class SwapBatch(NamedTuple):
    """Some rows and their donors' values, the sums so far, and room to work in one tree."""

    own_values: np.ndarray  # (row, lane)
    donated_values: np.ndarray  # (row, lane, draw); the row's own value in a lane of no swap
    swap_of_lane: np.ndarray  # (lane,)
    sums: np.ndarray  # (row, output) of the row's own leaves
    changes: np.ndarray  # (row, swap, output, draw) to those sums
    own_node: np.ndarray  # (row,) how far each row has come on its own path
    descending: np.ndarray  # a list of the rows that have not reached their own leaf
    departed: np.ndarray  # (row, swap) a bit for each draw that has left the row's own path
    detours: np.ndarray  # a list of the detours that are under way
    ended: np.ndarray  # a list of the detours that have reached a leaf


def sum_leaves(
    trees: PackedTrees,
    own_values: np.ndarray,
    donor_values: np.ndarray,
    swap_of_lane: np.ndarray,
    n_swaps: int,
    n_outputs: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' own (row, output) sums of leaves, and the (swap, draw, row, output) sums.

    ``own_values`` is (row, lane), and ``donor_values``, which is overwritten, is (draw, row, lane).
    ``swap_of_lane`` has the swap that replaces each lane, or ``n_swaps`` if none does.

    The rest of the batch is the kernel's scratch space. A detour is the way down a tree from a
    split at which a swap turns a row off its own path.
    """
    n_draws, n_rows, _ = donor_values.shape
    # The lanes of no swap make up one more, in which a row is its own donor and never turns off.
    is_kept = swap_of_lane == n_swaps
    donor_values[..., is_kept] = own_values[:, is_kept]
    n_all_swaps = n_swaps + 1
    # A draw is in at most one detour for each swap, and a list is written one past its end.
    most_detours = n_rows * n_all_swaps * n_draws + 1
    batch = SwapBatch(
        own_values=own_values,
        donated_values=np.ascontiguousarray(np.moveaxis(donor_values, 0, -1)),
        swap_of_lane=swap_of_lane,
        sums=np.zeros((n_rows, n_outputs)),
        changes=np.zeros((n_rows, n_all_swaps, n_outputs, n_draws)),
        own_node=np.empty(n_rows, np.uint32),
        descending=np.empty(n_rows, np.uint8),
        departed=np.zeros((n_rows, n_all_swaps), np.uint8),
        detours=np.empty(most_detours, DETOUR),
        ended=np.empty(most_detours, DETOUR),
    )
    _add_trees(trees, batch)
    changes = batch.changes[:, :n_swaps].transpose(1, 3, 0, 2)  # (swap, draw, row, output)
    return batch.sums, changes + batch.sums


def sum_own_leaves(trees: PackedTrees, values: np.ndarray) -> np.ndarray:
    """Return the (row, output) sums of leaves for (row, lane) values, with no swap made."""
    sums = np.zeros((len(values), trees.n_sums))
    nodes, descending = np.empty((2, MAX_ROWS), np.uint32)
    for rows in even_slices(len(values), MAX_ROWS):
        _add_own_leaves(trees, values[rows], nodes, descending, sums[rows])
    return sums


@kernel
def _add_own_leaves(
    trees: PackedTrees,
    values: np.ndarray,
    nodes: np.ndarray,
    descending: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the leaves that (row, lane) values reach to their (row, output) ``sums``.

    The other two arrays are scratch space: ``nodes`` has the node that each row has reached, and
    ``descending`` lists the rows that are not yet at a leaf.
    """
    splits = trees.splits
    for tree in range(len(trees.roots)):
        root = trees.roots[tree]
        for row in range(len(values)):
            descending[row] = row
            nodes[row] = root
        n_descending = len(values) if root < len(splits) else 0  # a tree may be a single leaf
        while n_descending:
            n_at_this_level, n_descending = n_descending, 0
            for position in range(n_at_this_level):
                row = descending[uintp(position)]
                split = splits[nodes[uintp(row)]]
                next_node = child(split, values[uintp(row), split.lane] <= split.threshold)
                nodes[uintp(row)] = next_node
                descending[uintp(n_descending)] = row
                n_descending += next_node < len(splits)
        for tree_output in range(trees.leaves.shape[1]):
            output = uintp(trees.first_outputs[tree] + tree_output)
            for row in range(len(values)):
                leaf = uintp(nodes[row] - len(splits))
                sums[row, output] += trees.leaves[leaf, uintp(tree_output)]


@kernel
def _add_trees(trees: PackedTrees, batch: SwapBatch) -> None:
    """Add every tree's leaves to the rows' own sums, and to the changes that swaps make.

    A detour is the way down a tree from a split at which a swap turns a row off its own path.
    """
    for tree in range(len(trees.roots)):
        n_detours = _follow_own_paths(trees.splits, trees.roots[tree], batch)
        n_ended = _follow_detours(trees.splits, n_detours, batch)
        _add_leaves(trees.leaves, len(trees.splits), trees.first_outputs[tree], n_ended, batch)


@kernel_step
def _draws_going_left(donated_values: np.ndarray, row: int, split: np.record) -> int:
    """Return a bit for each draw, which is set if the row's donor goes left at this split."""
    draws = 0
    for draw in range(donated_values.shape[2]):
        goes_left = donated_values[row, split.lane, uintp(draw)] <= split.threshold
        draws |= goes_left << draw
    return draws


@kernel_step
def _follow_own_paths(splits: np.ndarray, root: int, batch: SwapBatch) -> int:
    """Take each row to its leaf in one tree, and list a detour wherever draws first turn off.

    A detour is a row's way down the split's other side, with one swap made. Sets of draws are
    bits, and ``departed`` has, for each (row, swap), those that have turned off already.
    ``descending`` lists the rows that are not yet at a leaf. Return the number of detours.
    """
    n_rows = len(batch.own_values)
    all_draws = (1 << batch.donated_values.shape[2]) - 1
    for row in range(n_rows):
        batch.descending[row] = row
        batch.own_node[row] = root
    n_descending = n_rows if root < len(splits) else 0  # a tree may be a single leaf
    n_detours = 0
    while n_descending:
        n_at_this_level, n_descending = n_descending, 0
        for position in range(n_at_this_level):
            row = batch.descending[uintp(position)]
            split = splits[batch.own_node[row]]
            goes_left = batch.own_values[row, split.lane] <= split.threshold
            swap = batch.swap_of_lane[split.lane]

            left_draws = _draws_going_left(batch.donated_values, row, split)
            disagreeing_draws = left_draws ^ (all_draws * goes_left)
            turning_draws = disagreeing_draws & ~batch.departed[row, swap]
            batch.departed[row, swap] |= turning_draws

            detour = batch.detours[uintp(n_detours)]
            detour.node = child(split, not goes_left)
            detour.swap = swap
            detour.row = row
            detour.draws = turning_draws
            n_detours += turning_draws != 0

            next_node = child(split, goes_left)
            batch.own_node[row] = next_node
            batch.descending[uintp(n_descending)] = row
            n_descending += next_node < len(splits)
    return n_detours


@kernel_step
def _follow_detours(splits: np.ndarray, n_detours: int, batch: SwapBatch) -> int:
    """Take each detour to its leaf, and list it in ``ended``. Return the length of that list.

    A detour is a row's way down a tree, off its own path, with one swap made. It has a bit for
    each draw that came that way. Where those disagree, the ones that go left become a new detour.
    """
    detours = batch.detours
    n_ended = 0
    while n_detours:
        n_at_this_level, n_detours = n_detours, 0
        for position in range(n_at_this_level):
            detour = detours[uintp(position)]
            is_at_leaf = detour.node >= len(splits)
            batch.ended[uintp(n_ended)] = detour
            detours[uintp(n_detours)] = detour
            n_ended += is_at_leaf
            n_detours += not is_at_leaf
        for position in range(n_detours):
            detour = detours[uintp(position)]
            split = splits[detour.node]
            goes_left = batch.own_values[detour.row, split.lane] <= split.threshold
            if batch.swap_of_lane[split.lane] == detour.swap:
                left_draws = _draws_going_left(batch.donated_values, detour.row, split)
                left_draws &= detour.draws
                goes_left = left_draws == detour.draws
                draws_disagree = (left_draws != 0) & (not goes_left)

                detours[uintp(n_detours)] = detour
                fork = detours[uintp(n_detours)]
                fork.node = split.children[0]
                fork.draws = left_draws
                detour.draws ^= left_draws * draws_disagree
                n_detours += draws_disagree
            detour.node = child(split, goes_left)
    return n_ended


@kernel_step
def _add_leaves(
    leaves: np.ndarray, first_leaf: int, first_output: int, n_ended: int, batch: SwapBatch
) -> None:
    """Add one tree's leaves to the sums, and what its detours alter to the changes.

    ``first_leaf`` is the node number of ``leaves[0]``, and ``first_output`` is where this tree's
    outputs start among the forest's. A detour is a row's way to another leaf under one swap, with
    a bit for each draw that took it. This also clears ``departed``, the bits of the draws that
    left each row's own path, for the next tree.
    """
    for tree_output in range(leaves.shape[1]):
        output = uintp(first_output + tree_output)
        for row in range(len(batch.own_values)):
            own_leaf = uintp(batch.own_node[row] - first_leaf)
            batch.sums[row, output] += leaves[own_leaf, uintp(tree_output)]
    for position in range(n_ended):
        detour = batch.ended[uintp(position)]
        leaf = uintp(detour.node - first_leaf)
        own_leaf = uintp(batch.own_node[detour.row] - first_leaf)
        batch.departed[detour.row, detour.swap] = 0
        for tree_output in range(leaves.shape[1]):
            output = uintp(first_output + tree_output)
            change = leaves[leaf, uintp(tree_output)] - leaves[own_leaf, uintp(tree_output)]
            for draw in range(batch.changes.shape[3]):
                took_detour = (detour.draws >> draw) & 1
                batch.changes[detour.row, detour.swap, output, uintp(draw)] += change * took_detour
