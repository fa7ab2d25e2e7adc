"""The compiled descents of a row and its donor together, which fork only where the two part.

As in `kernel`, the forks of several pairs advance a level at a time, so that the processor can
overlap steps whose turns it cannot guess.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, uint64, uintp

from patchimp._routes.forest.trees import PackedTrees

PAIRS_AT_ONCE = 16

# A way down a tree, for the coalitions that have `owned` units from the row and `lent` from the
# donor. It left its `parent` by taking `unit` from the donor. `weight` is owned! lent! / (both)!.
_PLACE = [("node", "u4"), ("row", "u4"), ("donor", "u4"), ("pair", "u4")]
_ORIGIN = [("parent", "u4"), ("unit", "u4"), ("owned", "u4"), ("lent", "u4")]
FORK = np.dtype([*_PLACE, *_ORIGIN, ("weight", "f8"), ("gain", "f8"), ("loss", "f8")])
# A way down a tree, for a walk's steps from `first` to before `last`.
STRETCH = np.dtype([*_PLACE, ("first", "u4"), ("last", "u4")])

_kernel = njit(nogil=True, cache=True, no_cfunc_wrapper=True, _nrt=False)
_step = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, error_model="numpy")


class Pairs(NamedTuple):
    values: np.ndarray  # (row of the feed, column)
    rows: np.ndarray  # (pair,) positions in the values
    donors: np.ndarray


class Room(NamedTuple):
    ways: np.ndarray  # of FORK or STRETCH
    moving: np.ndarray  # (way,) a list of those that have not reached a leaf
    parted: np.ndarray  # (way,) a list of those at a split where row and donor part
    settled: np.ndarray  # (way, word) two bits for each unit: from the row, from the donor


def new_room(kind: np.dtype, size: int, units: int = 0) -> Room:
    moving, parted = np.empty((2, size + 1), np.uint32)
    return Room(np.empty(size, kind), moving, parted, np.empty((size, -(-units // 32)), np.uint64))


@_kernel
def add_shares(
    trees: PackedTrees, pairs: Pairs, unit_of: np.ndarray, room: Room, shares: np.ndarray
) -> bool:
    """Add each pair's Shapley values to (pair, unit, output). False if the room is too small."""
    splits, ways = trees.splits, room.ways
    for tree in range(len(trees.roots)):
        for first in range(0, len(pairs.rows), PAIRS_AT_ONCE):
            started = count = moving = _start(trees.roots[tree], pairs, first, room)
            for at in range(started):
                ways[at].owned, ways[at].lent, ways[at].weight = 0, 0, 1.0
                for word in range(room.settled.shape[1]):
                    room.settled[at, word] = 0
            while moving:
                moving, parted = _advance(splits, pairs.values, room, moving)
                if count + parted > len(ways):
                    return False
                moving, count = _fork(splits, pairs.values, unit_of, room, moving, parted, count)
            for output in range(trees.leaves.shape[1]):
                _share_out(trees, tree, output, ways, started, count, shares)
    return True


@_kernel
def add_steps(
    trees: PackedTrees, pairs: Pairs, step_of: np.ndarray, room: Room, changes: np.ndarray
) -> None:
    """Add to (pair, step, output) what each step changes on the walk from the row to the donor.

    ``step_of`` is the step at which each column is given up. The last step is only a margin.
    """
    splits, ways = trees.splits, room.ways
    for tree in range(len(trees.roots)):
        for first in range(0, len(pairs.rows), PAIRS_AT_ONCE):
            count = moving = _start(trees.roots[tree], pairs, first, room)
            for at in range(count):
                ways[at].first, ways[at].last = 0, changes.shape[1] - 1
            while moving:
                moving, parted = _advance(splits, pairs.values, room, moving)
                moving, count = _cut(splits, pairs.values, step_of, room, moving, parted, count)
            for output in range(trees.leaves.shape[1]):
                target = uintp(trees.first_outputs[tree] + output)
                for at in range(count):
                    way = ways[uintp(at)]
                    value = trees.leaves[uintp(way.node - len(splits)), uintp(output)]
                    changes[way.pair, way.first, target] += value
                    changes[way.pair, way.last, target] -= value


@_step
def _start(root: int, pairs: Pairs, first: int, room: Room) -> int:
    count = min(PAIRS_AT_ONCE, len(pairs.rows) - first)
    for at in range(count):
        way, pair = room.ways[at], first + at
        way.node, way.row, way.donor, way.pair = root, pairs.rows[pair], pairs.donors[pair], pair
        room.moving[at] = at
    return count


@_step
def _advance(splits: np.ndarray, values: np.ndarray, room: Room, count: int) -> tuple[int, int]:
    """Drop the ways that are at a leaf, move those on which both agree, and list the others."""
    inner = 0
    for position in range(count):
        at = room.moving[uintp(position)]
        room.moving[uintp(inner)] = at
        inner += room.ways[at].node < len(splits)
    moving = parted = 0
    for position in range(inner):
        at = room.moving[uintp(position)]
        way = room.ways[at]
        split = splits[way.node]
        left = values[way.row, split.column] <= split.threshold
        agree = left == (values[way.donor, split.column] <= split.threshold)
        child = split.children[uintp(not left)]
        way.node = child * agree + way.node * (not agree)
        room.moving[uintp(moving)] = room.parted[uintp(parted)] = at
        moving += agree
        parted += not agree
    return moving, parted


@_step
def _fork(
    splits: np.ndarray,
    values: np.ndarray,
    unit_of: np.ndarray,
    room: Room,
    moving: int,
    parted: int,
    count: int,
) -> tuple[int, int]:
    """Follow the row, and start a way for the donor, unless the unit was settled further up."""
    for position in range(parted):
        at, new = room.parted[uintp(position)], uintp(count)
        way, fork = room.ways[at], room.ways[new]
        split = splits[way.node]
        left = values[way.row, split.column] <= split.threshold
        unit = unit_of[split.column]
        word, shift = uintp(unit >> 5), uint64((unit & 31) * 2)
        side = room.settled[at, word] >> shift & uint64(3)
        way.node = split.children[uintp(left == (side == 2))]
        room.moving[uintp(moving)] = at
        moving += 1
        if side:
            continue
        for each in range(room.settled.shape[1]):
            room.settled[new, uintp(each)] = room.settled[at, uintp(each)]
        room.settled[at, word] |= uint64(1) << shift
        room.settled[new, word] |= uint64(2) << shift
        weight = way.weight / (way.owned + way.lent + 1)
        fork.node, fork.row, fork.donor = split.children[uintp(left)], way.row, way.donor
        fork.pair, fork.parent, fork.unit = way.pair, at, unit
        fork.owned, fork.lent = way.owned, way.lent + 1
        way.owned += 1
        way.weight, fork.weight = weight * way.owned, weight * fork.lent
        room.moving[uintp(moving)] = new
        moving, count = moving + 1, count + 1
    return moving, count


@_step
def _share_out(
    trees: PackedTrees,
    tree: int,
    output: int,
    ways: np.ndarray,
    started: int,
    count: int,
    shares: np.ndarray,
) -> None:
    """A leaf is gained by the units that it needs from the row, and lost by those of the donor."""
    for at in range(count):
        way = ways[uintp(at)]
        value = way.weight * trees.leaves[uintp(way.node - len(trees.splits)), uintp(output)]
        way.gain, way.loss = value / max(way.owned, 1), value / max(way.lent, 1)
    target = uintp(trees.first_outputs[tree] + output)
    for at in range(count - 1, started - 1, -1):
        fork = ways[uintp(at)]
        way = ways[fork.parent]
        shares[fork.pair, fork.unit, target] += way.gain - fork.loss
        way.gain += fork.gain
        way.loss += fork.loss


@_step
def _cut(
    splits: np.ndarray,
    values: np.ndarray,
    step_of: np.ndarray,
    room: Room,
    moving: int,
    parted: int,
    count: int,
) -> tuple[int, int]:
    """The steps before the column's own follow the row, and the others the donor."""
    for position in range(parted):
        at, new = room.parted[uintp(position)], uintp(count)
        way, later = room.ways[at], room.ways[new]
        split = splits[way.node]
        left, step = values[way.row, split.column] <= split.threshold, step_of[split.column]
        given_up = step <= way.first
        forks = (not given_up) & (step < way.last)
        later.node, later.row, later.donor = split.children[uintp(left)], way.row, way.donor
        later.pair, later.first, later.last = way.pair, step, way.last
        way.node = split.children[uintp(left == given_up)]
        way.last = step * forks + way.last * (not forks)
        room.moving[uintp(moving)], room.moving[uintp(moving + 1)] = at, new
        moving, count = moving + 1 + forks, count + forks
    return moving, count
