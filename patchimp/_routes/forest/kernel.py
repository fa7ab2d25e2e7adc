"""The compiled walk.

A swap changes a tree's answer for a row only from a split on the row's path that tests a swapped
column and sends the donor the other way. Each such detour is walked once for all the draws that
take it. Walks advance a level at a time, and leave their list by arithmetic on its length, not by
a branch: the processor cannot guess a tree's turns, but it can overlap independent steps.

Indices are unsigned, which spares Numba's test for negative ones.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit, uintp

from patchimp._routes.forest.trees import PackedTrees

# A row on its way down with one swap made; `draws` has a bit for each draw that came this way.
WALK = np.dtype([("node", "u4"), ("swap", "u2"), ("row", "u1"), ("draws", "u1")], align=True)
MAX_ROWS, MAX_DRAWS = 256, 8

_step = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


class Batch(NamedTuple):
    """Some rows, and room to walk them. A new name would break the caches that Numba has made."""

    own: np.ndarray  # (row, column)
    donated: np.ndarray  # (row, column, draw); the row's own value in a column of no swap
    swap_of: np.ndarray  # (column,)
    sums: np.ndarray  # (row, output) of the row's own leaves
    changes: np.ndarray  # (row, swap, output, draw) to those sums
    own_node: np.ndarray  # (row,)
    departed: np.ndarray  # (row, swap) draws that have left the row's own path
    walks: np.ndarray
    ended: np.ndarray


def new_batch(
    own: np.ndarray, donated: np.ndarray, swap_of: np.ndarray, swaps: int, outputs: int
) -> Batch:
    rows, _, draws = donated.shape
    walks, ended = np.empty((2, rows * swaps * draws + 1), WALK)  # a draw is in one walk a swap
    sums, changes = np.zeros((rows, outputs)), np.zeros((rows, swaps, outputs, draws))
    own_node, departed = np.empty(rows, np.uint32), np.zeros((rows, swaps), np.uint8)
    return Batch(own, donated, swap_of, sums, changes, own_node, departed, walks, ended)


@njit(nogil=True, cache=True, no_cfunc_wrapper=True, _nrt=False)
def walk_forest(trees: PackedTrees, batch: Batch) -> None:
    """Fill in the batch's ``sums`` and ``changes``."""
    for tree in range(len(trees.roots)):
        detours = _walk_own_paths(trees.splits, trees.roots[tree], batch)
        ended = _walk_detours(trees.splits, detours, batch)
        _add_leaves(trees.leaves, len(trees.splits), trees.first_outputs[tree], ended, batch)


@_step
def _draws_going_left(donated: np.ndarray, row: int, split: Any) -> int:
    draws = 0
    for draw in range(donated.shape[2]):
        draws |= (donated[row, split.column, uintp(draw)] <= split.threshold) << draw
    return draws


@_step
def _walk_own_paths(splits: np.ndarray, root: int, batch: Batch) -> int:
    """Take each row to its leaf, starting a walk wherever draws first turn off. Counts those."""
    rows, all_draws, detours = batch.ended, (1 << batch.donated.shape[2]) - 1, 0
    for row in range(len(batch.own)):
        rows[row].row, batch.own_node[row] = row, root
    walking = len(batch.own) if root < len(splits) else 0
    while walking:
        count, walking = walking, 0
        for position in range(count):
            row = rows[uintp(position)].row
            split = splits[batch.own_node[row]]
            left = batch.own[row, split.column] <= split.threshold
            swap = batch.swap_of[split.column]
            turning = _draws_going_left(batch.donated, row, split) ^ (all_draws * left)
            turning &= ~batch.departed[row, swap]
            batch.departed[row, swap] |= turning

            walk = batch.walks[uintp(detours)]
            walk.node, walk.swap = split.children[uintp(left)], swap
            walk.row, walk.draws = row, turning
            detours += turning != 0

            node = split.children[uintp(not left)]
            batch.own_node[row], rows[uintp(walking)].row = node, row
            walking += node < len(splits)
    return detours


@_step
def _walk_detours(splits: np.ndarray, walking: int, batch: Batch) -> int:
    """Move each walk to ``ended`` at its leaf, forking where its draws disagree. Counts them."""
    walks, ended = batch.walks, 0
    while walking:
        count, walking = walking, 0
        for position in range(count):
            walk = walks[uintp(position)]
            at_leaf = walk.node >= len(splits)
            batch.ended[uintp(ended)] = walk
            walks[uintp(walking)] = walk
            ended += at_leaf
            walking += not at_leaf
        for position in range(walking):
            walk = walks[uintp(position)]
            split = splits[walk.node]
            left = batch.own[walk.row, split.column] <= split.threshold
            if batch.swap_of[split.column] == walk.swap:
                going_left = _draws_going_left(batch.donated, walk.row, split) & walk.draws
                left = going_left == walk.draws
                walks[uintp(walking)] = walk
                fork = walks[uintp(walking)]
                fork.node, fork.draws = split.children[0], going_left
                forks = (going_left != 0) & (not left)
                walk.draws ^= going_left * forks
                walking += forks
            walk.node = split.children[uintp(not left)]
    return ended


@_step
def _add_leaves(leaves: np.ndarray, first_leaf: int, first: int, ended: int, batch: Batch) -> None:
    for output in range(leaves.shape[1]):
        column, target = uintp(output), uintp(first + output)
        for row in range(len(batch.own)):
            batch.sums[row, target] += leaves[uintp(batch.own_node[row] - first_leaf), column]
    for position in range(ended):
        walk = batch.ended[uintp(position)]
        leaf, own = uintp(walk.node - first_leaf), uintp(batch.own_node[walk.row] - first_leaf)
        batch.departed[walk.row, walk.swap] = 0
        for output in range(leaves.shape[1]):
            column, target = uintp(output), uintp(first + output)
            change = leaves[leaf, column] - leaves[own, column]
            for draw in range(batch.changes.shape[3]):
                taken = (walk.draws >> draw) & 1
                batch.changes[walk.row, walk.swap, target, uintp(draw)] += change * taken
