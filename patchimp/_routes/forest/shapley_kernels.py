"""The compiled descents of a row and its donor together, for Shapley values.

A *pair* is a row and its donor. Any mixture of the two follows the same *path* down a tree as long
as they agree, so a path forks only at a split where they part.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64, uintp

from patchimp._routes.forest.compiling import child, kernel, kernel_step
from patchimp._routes.forest.trees import PackedTrees

_PAIRS_AT_ONCE = 16  # whose paths advance side by side

_PATH_FIELDS = [
    ("node", "u4"),  # that the path has reached
    ("row", "u4"),  # a position in the pool
    ("donor", "u4"),  # a position in the pool
    ("pair", "u4"),  # a position in the batch
]
# The path of all the mixtures that take certain units from the row, and others from the donor.
_SHARE_PATH = np.dtype(
    [
        *_PATH_FIELDS,
        ("parent", "u4"),  # the path that it forked from
        ("unit", "u4"),  # that it took from the donor at that fork
        ("n_own", "u4"),  # the number of units that it needs from the row
        ("n_donated", "u4"),  # the number of units that it needs from the donor
        ("weight", "f8"),  # n_own! n_donated! / (n_own + n_donated)!
        ("gain", "f8"),  # what a unit that it needs from the row gains by it and its forks
        ("loss", "f8"),  # what a unit that it needs from the donor loses by it and its forks
    ]
)
# The path of the steps of a walk from `first_step` up to, but not including, `end_step`.
_STEP_PATH = np.dtype([*_PATH_FIELDS, ("first_step", "u4"), ("end_step", "u4")])

# A path keeps two bits for each unit, which are 0 until it takes that unit from one side.
_FROM_ROW = 1
_FROM_DONOR = 2
_BITS_PER_UNIT = 2
_UNITS_PER_WORD = 32


class PairBatch(NamedTuple):
    """Some pairs of a row and its donor."""

    values: np.ndarray  # (row of the pool, lane)
    rows: np.ndarray  # (pair,) positions in the pool
    donors: np.ndarray  # (pair,) positions in the pool

    @classmethod
    def of(cls, values: np.ndarray, rows: np.ndarray, donors: np.ndarray) -> "PairBatch":
        """Pair rows with donors, by their positions in (row of the pool, lane) values.

        The positions are copied to plain arrays, as Numba compiles anew for each other kind.
        """
        return cls(values, np.array(rows, np.intp), np.array(donors, np.intp))


class PathRoom(NamedTuple):
    """Room for the paths of a few pairs through one tree."""

    paths: np.ndarray
    moving: np.ndarray  # a list of the numbers of the paths that may go further
    parted: np.ndarray  # a list of the numbers of the paths at a split where row and donor part
    sides: np.ndarray  # (path, word) the bits that say which side each unit is taken from


def room_for_shares(n_paths: int, n_units: int) -> PathRoom:
    """Return scratch space for `add_shares` to follow so many paths down a tree.

    A path has two bits for each unit, packed in 64-bit words.
    """
    n_words = (n_units + _UNITS_PER_WORD - 1) // _UNITS_PER_WORD
    return _room(np.empty(n_paths, _SHARE_PATH), n_words)


def room_for_steps(n_steps: int) -> PathRoom:
    """Return scratch space for all the paths down a tree that walks of so many steps can take."""
    # A pair has at most one path for each step, and the paths are written one past their end.
    return _room(np.empty(_PAIRS_AT_ONCE * n_steps + 1, _STEP_PATH), n_words=0)


def _room(paths: np.ndarray, n_words: int) -> PathRoom:
    """Return the kernels' scratch space around an empty array of paths down a tree.

    ``moving`` will list the paths that may go further, and ``parted`` those at a split where row
    and donor disagree. ``sides`` has ``n_words`` words of bits for each path, which say whether
    it takes each unit from the row or the donor.
    """
    moving, parted = np.empty((2, len(paths) + 1), np.uint32)
    return PathRoom(paths, moving, parted, sides=np.empty((len(paths), n_words), np.uint64))


@kernel
def add_shares(
    trees: PackedTrees,
    pairs: PairBatch,
    unit_of_lane: np.ndarray,
    room: PathRoom,
    shares: np.ndarray,
) -> bool:
    """Add each pair's Shapley values to the (pair, unit, output) ``shares``.

    A path is one way down a tree for a mixture of the row and its donor, and needs ``n_own`` units
    from the row and ``n_donated`` from the donor. ``sides`` says which. It moves while the two
    agree, and forks at a split where they have parted. ``room`` is scratch space for the paths.
    Return False if that is too small, in which case the shares are incomplete.
    """
    splits, paths = trees.splits, room.paths
    for tree in range(len(trees.roots)):
        for first_pair in range(0, len(pairs.rows), _PAIRS_AT_ONCE):
            n_pairs = _start_paths(trees.roots[tree], pairs, first_pair, room)
            for number in range(n_pairs):
                paths[number].n_own = 0
                paths[number].n_donated = 0
                paths[number].weight = 1.0
                for word in range(room.sides.shape[1]):
                    room.sides[number, word] = 0
            n_paths = n_moving = n_pairs
            while n_moving:
                n_moving, n_parted = _advance(splits, pairs.values, room, n_moving)
                if n_paths + n_parted > len(paths):
                    return False
                n_moving, n_paths = _fork_by_unit(
                    splits, pairs.values, unit_of_lane, room, n_moving, n_parted, n_paths
                )
            for tree_output in range(trees.leaves.shape[1]):
                _share_out(trees, tree, tree_output, paths, n_pairs, n_paths, shares)
    return True


@kernel
def add_steps(
    trees: PackedTrees,
    pairs: PairBatch,
    step_of_lane: np.ndarray,
    room: PathRoom,
    changes: np.ndarray,
) -> None:
    """Add to ``changes`` what each step alters in the sums, on the walk from a row to its donor.

    ``step_of_lane`` is the step from which each lane has the donor's value. ``changes`` is
    (pair, step, output), with a spare step at the end, where the last leaves are taken off again.

    A path is the way down a tree for the walk's steps from ``first_step`` up to ``end_step``. It
    moves while row and donor agree, and may fork where they have parted. ``room`` is scratch
    space for the paths.
    """
    splits, paths = trees.splits, room.paths
    n_steps = changes.shape[1] - 1
    for tree in range(len(trees.roots)):
        for first_pair in range(0, len(pairs.rows), _PAIRS_AT_ONCE):
            n_paths = n_moving = _start_paths(trees.roots[tree], pairs, first_pair, room)
            for number in range(n_paths):
                paths[number].first_step = 0
                paths[number].end_step = n_steps
            while n_moving:
                n_moving, n_parted = _advance(splits, pairs.values, room, n_moving)
                n_moving, n_paths = _fork_by_step(
                    splits, pairs.values, step_of_lane, room, n_moving, n_parted, n_paths
                )
            for tree_output in range(trees.leaves.shape[1]):
                output = uintp(trees.first_outputs[tree] + tree_output)
                for number in range(n_paths):
                    path = paths[uintp(number)]
                    leaf_value = trees.leaves[uintp(path.node - len(splits)), uintp(tree_output)]
                    changes[path.pair, path.first_step, output] += leaf_value
                    changes[path.pair, path.end_step, output] -= leaf_value


@kernel_step
def _start_paths(root: int, pairs: PairBatch, first_pair: int, room: PathRoom) -> int:
    """Start a path at a tree's root for each of the next few pairs, and return how many.

    ``room`` is scratch space: it holds the paths, and lists those that are still moving down.
    """
    n_pairs = min(_PAIRS_AT_ONCE, len(pairs.rows) - first_pair)
    for number in range(n_pairs):
        path = room.paths[number]
        pair = first_pair + number
        path.node = root
        path.row = pairs.rows[pair]
        path.donor = pairs.donors[pair]
        path.pair = pair
        room.moving[number] = number
    return n_pairs


@kernel_step
def _advance(
    splits: np.ndarray, values: np.ndarray, room: PathRoom, n_moving: int
) -> tuple[int, int]:
    """Take the moving paths one level down where row and donor agree, and list the others.

    ``room.moving`` lists the paths that may go further down the tree, and ``room.parted`` those at
    a split where row and donor disagree. A path at a leaf is dropped from both. Return the lists'
    new lengths. ``values`` is (row of the pool, lane).
    """
    n_at_splits = 0
    for position in range(n_moving):
        number = room.moving[uintp(position)]
        room.moving[uintp(n_at_splits)] = number
        n_at_splits += room.paths[number].node < len(splits)
    n_agreed = n_parted = 0
    for position in range(n_at_splits):
        number = room.moving[uintp(position)]
        path = room.paths[number]
        split = splits[path.node]
        row_goes_left = values[path.row, split.lane] <= split.threshold
        donor_goes_left = values[path.donor, split.lane] <= split.threshold
        agree = row_goes_left == donor_goes_left
        path.node = _choose(agree, child(split, row_goes_left), path.node)
        room.moving[uintp(n_agreed)] = number
        room.parted[uintp(n_parted)] = number
        n_agreed += agree
        n_parted += not agree
    return n_agreed, n_parted


@kernel_step
def _choose(condition: bool, if_true: int, if_false: int) -> int:
    """Return one of two integers by arithmetic, so that the processor has no branch to guess."""
    return if_true * condition + if_false * (not condition)


@kernel_step
def _fork_by_unit(
    splits: np.ndarray,
    values: np.ndarray,
    unit_of_lane: np.ndarray,
    room: PathRoom,
    n_moving: int,
    n_parted: int,
    n_paths: int,
) -> tuple[int, int]:
    """Fork each path at a split where row and donor disagree, so that one path follows each.

    ``room.parted`` lists those paths, and ``room.moving`` the ones that may go further.
    ``room.sides`` has two bits for each path and unit, set once it has taken that unit from the
    row or the donor; it then follows that side again, and does not fork. A path needs ``n_own``
    units from the row and ``n_donated`` from the donor, and its Shapley ``weight`` is n_own!
    n_donated! / (n_own + n_donated)!.

    Return the new length of ``room.moving``, and the new number of paths.
    """
    for position in range(n_parted):
        number = room.parted[uintp(position)]
        path = room.paths[number]
        split = splits[path.node]
        row_goes_left = values[path.row, split.lane] <= split.threshold
        unit = uint64(unit_of_lane[split.lane])
        unit_word = unit // uint64(_UNITS_PER_WORD)
        unit_shift = unit % uint64(_UNITS_PER_WORD) * uint64(_BITS_PER_UNIT)
        side = (room.sides[number, unit_word] >> unit_shift) & uint64(_FROM_ROW | _FROM_DONOR)
        follows_donor = side == _FROM_DONOR
        path.node = child(split, row_goes_left != follows_donor)
        room.moving[uintp(n_moving)] = number
        n_moving += 1
        if side != 0:
            continue

        fork_number = uintp(n_paths)
        for word in range(room.sides.shape[1]):
            room.sides[fork_number, uintp(word)] = room.sides[number, uintp(word)]
        room.sides[number, unit_word] |= uint64(_FROM_ROW) << unit_shift
        room.sides[fork_number, unit_word] |= uint64(_FROM_DONOR) << unit_shift

        fork = room.paths[fork_number]
        fork.node = child(split, not row_goes_left)
        fork.row, fork.donor, fork.pair = path.row, path.donor, path.pair
        fork.parent = number
        fork.unit = unit
        fork.n_own = path.n_own
        fork.n_donated = path.n_donated + 1
        path.n_own += 1
        weight_per_unit = path.weight / (path.n_own + path.n_donated)
        path.weight = weight_per_unit * path.n_own
        fork.weight = weight_per_unit * fork.n_donated
        room.moving[uintp(n_moving)] = fork_number
        n_moving += 1
        n_paths += 1
    return n_moving, n_paths


@kernel_step
def _share_out(
    trees: PackedTrees,
    tree: int,
    tree_output: int,
    paths: np.ndarray,
    n_pairs: int,
    n_paths: int,
    shares: np.ndarray,
) -> None:
    """Add the leaves that the paths reached in one tree to the (pair, unit, output) ``shares``.

    A leaf is gained by the units that its path needs from the row, and lost by those that it needs
    from the donor. The first ``n_pairs`` paths began at the root, and the others are forks.
    """
    for number in range(n_paths):
        path = paths[uintp(number)]
        leaf = uintp(path.node - len(trees.splits))
        weighted_leaf = path.weight * trees.leaves[leaf, uintp(tree_output)]
        path.gain = weighted_leaf / max(path.n_own, 1)
        path.loss = weighted_leaf / max(path.n_donated, 1)
    output = uintp(trees.first_outputs[tree] + tree_output)
    # Going from the last fork to the first, the two sides of each have gathered all below them.
    for number in range(n_paths - 1, n_pairs - 1, -1):
        fork = paths[uintp(number)]
        parent = paths[fork.parent]
        shares[fork.pair, fork.unit, output] += parent.gain - fork.loss
        parent.gain += fork.gain
        parent.loss += fork.loss


@kernel_step
def _fork_by_step(
    splits: np.ndarray,
    values: np.ndarray,
    step_of_lane: np.ndarray,
    room: PathRoom,
    n_moving: int,
    n_parted: int,
    n_paths: int,
) -> tuple[int, int]:
    """Move on each parted path: after the row until the split's lane is swapped, then the donor.

    ``room.parted`` lists the paths at a split where row and donor disagree, and ``room.moving``
    those that may go further. A path serves the walk's steps from ``first_step`` up to
    ``end_step``. With steps on both sides of the swap it forks, and keeps the earlier ones. Return
    the new length of ``room.moving``, and the new number of paths.
    """
    for position in range(n_parted):
        number = room.parted[uintp(position)]
        path = room.paths[number]
        split = splits[path.node]
        row_goes_left = values[path.row, split.lane] <= split.threshold
        swap_step = step_of_lane[split.lane]
        follows_donor = swap_step <= path.first_step
        does_fork = (not follows_donor) & (swap_step < path.end_step)

        fork_number = uintp(n_paths)
        fork = room.paths[fork_number]
        fork.node = child(split, not row_goes_left)
        fork.row, fork.donor, fork.pair = path.row, path.donor, path.pair
        fork.first_step = swap_step
        fork.end_step = path.end_step

        path.node = child(split, row_goes_left != follows_donor)
        path.end_step = _choose(does_fork, swap_step, path.end_step)
        room.moving[uintp(n_moving)] = number
        room.moving[uintp(n_moving + 1)] = fork_number
        n_moving += 1 + does_fork
        n_paths += does_fork
    return n_moving, n_paths
