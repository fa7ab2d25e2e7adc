"""The compiled loops behind `terms`, which says what a term, a slot and a mask are.

Each loop takes the terms depth first over a batch of rows that is stored by lane, so that a
node's masks are its parent's with at most one bit more.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import uint32, uintp

from patchimp._routes.forest.compiling import kernel, kernel_step
from patchimp._routes.forest.trees import LANES_PER_COLUMN, PackedTrees

_LEFT, _RIGHT = 0, 1  # the sides
_ROWS_FOR_A_MASK = 2  # from which it pays to work out each mask's value once

TERM = np.dtype(
    [
        ("split", "u4"),  # its number among the packed splits
        ("tree", "u4"),
        ("depth", "u4"),  # of the split, where a root's is 0
        ("side", "u4"),  # of its parent, on which the split lies
        ("unit", "u4"),  # that the split tests
        ("slot", "u4"),  # of that unit
        ("n_slots", "u4"),  # the number of distinct units on the path, this one included
        ("is_new_unit", "u4"),  # whether no split further up the path tests that unit
    ]
)


class RowBatch(NamedTuple):
    """Some rows, and room for their way down one tree."""

    lanes: np.ndarray  # (lane, row)
    masks: np.ndarray  # (depth, side, row) at the two nodes of each depth on the present path
    goes_left: np.ndarray  # (row,) at the present split
    unit_of_slot: np.ndarray  # (slot,) on the present path
    value_of_mask: np.ndarray  # (slot, mask) of the present term, and of any carried down to it

    @classmethod
    def of(cls, lanes: np.ndarray, terms: np.ndarray, fewest_masks: int = 0) -> "RowBatch":
        """Make scratch space to take the rows of (lane, row) values through these terms.

        ``masks`` is (depth, side, row), for the two nodes at each depth of the present path.
        ``value_of_mask`` is (slot, mask), and holds the present term's Shapley values.
        """
        n_rows = lanes.shape[1]
        n_masks = max(n_rows // _ROWS_FOR_A_MASK, fewest_masks)
        n_depths = int(terms["depth"].max(initial=0)) + 2  # the last holds the deepest leaves
        return cls(
            lanes=np.ascontiguousarray(lanes),
            masks=np.zeros((n_depths, 2, n_rows), np.uint32),
            goes_left=np.empty(n_rows, np.bool_),
            unit_of_slot=np.empty(n_depths, np.uint32),
            value_of_mask=np.zeros((n_masks.bit_length(), n_masks)),
        )


class TermRoom(NamedTuple):
    """Room to work out the formula for one term. A set of slots is known by its bits."""

    shares: np.ndarray  # (set,) of the background, that fails just these slots
    gains: np.ndarray  # (set,) A, for a row that passes just these slots
    losses: np.ndarray  # (set,) K, for such a row
    set_sizes: np.ndarray  # (set,)
    order_weights: np.ndarray  # w(s) for d slots is at [d, s + 1]

    @classmethod
    def of(cls, terms: np.ndarray) -> "TermRoom":
        """Make scratch space to work out the tables of any of these terms.

        A set of slots is known by its bits, and ``set_sizes`` counts those. ``order_weights[d, s
        + 1]`` is Shapley's weight for a set of s among d slots. ``shares``, ``gains`` and
        ``losses`` are left empty, with an entry for each set.
        """
        most_slots = int(terms["n_slots"].max(initial=0))
        set_sizes = np.zeros(1, np.uint8)
        order_weights = np.zeros((most_slots + 1, most_slots + 2))
        for n_slots in range(1, most_slots + 1):
            set_sizes = np.concatenate([set_sizes, set_sizes + 1])
            for size in range(n_slots):
                order_weights[n_slots, size + 1] = 1 / (n_slots * math.comb(n_slots - 1, size))
        shares, gains, losses = np.empty((3, len(set_sizes)))
        return cls(shares, gains, losses, set_sizes, order_weights)


class Tables(NamedTuple):
    """What the background contributes. A term has one entry in each table for each mask."""

    starts: np.ndarray  # (term + 1,) where each term's entries start
    gains: np.ndarray  # (entry,) A in the formula of `terms`
    losses: np.ndarray  # (entry,) K in that formula
    failed_slots: np.ndarray  # (term,) a bit for each slot that some row of the background fails


class WeightedDonors(NamedTuple):
    """A few donors for all rows, whom each unit weighs in its own way.

    A *pairing* is a donor's mask and a row's that have no bit in common, as otherwise no mixture of
    the two reaches the term. The 3^d pairings of the first d slots come first.
    """

    weights: np.ndarray  # (unit, donor)
    donor_masks: np.ndarray  # (pairing,)
    row_masks: np.ndarray  # (pairing,)
    shares: np.ndarray  # (slot, pairing) of a term's step
    weight_of_mask: np.ndarray  # (mask,) room to sum one unit's weights

    @classmethod
    def of(cls, weights: np.ndarray, n_slots: int) -> "WeightedDonors":
        """Prepare (unit, donor) weights for terms of up to so many slots.

        A pairing is a donor's mask and a row's with no bit in common, as otherwise no mixture of
        the two reaches the term. Its digits in base 3 say who fails each slot: neither, the
        donor or the row. ``shares`` is each slot's (slot, pairing) Shapley share of a term.
        """
        slots = np.arange(n_slots)[:, None]
        digits = np.arange(3**n_slots) // 3**slots % 3  # (slot, pairing)
        donor_fails, row_fails = digits == 1, digits == 2
        donor_count, row_count = donor_fails.sum(axis=0), row_fails.sum(axis=0)
        factorials = np.cumprod([1.0, *range(1, n_slots + 1)])
        order_counts = factorials[donor_count] * factorials[row_count]
        # The slots that the donor fails gain together, and those that the row fails lose as much.
        signs = donor_fails / np.maximum(donor_count, 1) - row_fails / np.maximum(row_count, 1)
        return cls(
            weights=weights.copy(),
            donor_masks=(donor_fails << slots).sum(axis=0, dtype=np.uint32),
            row_masks=(row_fails << slots).sum(axis=0, dtype=np.uint32),
            shares=signs * order_counts / factorials[donor_count + row_count],
            weight_of_mask=np.empty(1 << n_slots),
        )


class _Formula(NamedTuple):
    """One term's step, and its part of the `Tables`."""

    step: float
    gains: np.ndarray  # (mask,)
    losses: np.ndarray  # (mask,)
    failed_slots: int


@kernel
def list_terms(
    roots: np.ndarray,
    children: np.ndarray,
    unit_of_split: np.ndarray,
    waiting: np.ndarray,
    unit_of_slot: np.ndarray,
    terms: np.ndarray,
) -> int:
    """Write the term of each split into ``terms``, depth first, and return how many there are.

    ``children`` is (split, side). ``waiting`` is room for a stack of terms, each of which has its
    parent's ``n_slots`` until its turn comes, and ``unit_of_slot`` is room for a path's units.
    """
    n_terms = 0
    for tree in range(len(roots)):
        waiting[0].split = roots[tree]
        waiting[0].depth = waiting[0].side = waiting[0].n_slots = 0
        n_waiting = 1
        while n_waiting:
            n_waiting -= 1
            is_leaf = waiting[n_waiting].split >= len(children)
            if is_leaf:
                continue
            terms[n_terms] = waiting[n_waiting]
            term = terms[n_terms]
            n_terms += 1
            term.tree = tree
            term.unit = unit_of_split[term.split]
            term.slot = 0
            while term.slot < term.n_slots and unit_of_slot[term.slot] != term.unit:
                term.slot += 1
            unit_of_slot[term.slot] = term.unit
            term.is_new_unit = term.slot == term.n_slots
            term.n_slots = max(term.n_slots, term.slot + 1)
            for side in range(2):
                below = waiting[n_waiting]
                below.split = children[term.split, side]
                below.depth = term.depth + 1
                below.side = side
                below.n_slots = term.n_slots
                n_waiting += 1
    return n_terms


@kernel
def count_masks(
    trees: PackedTrees, terms: np.ndarray, starts: np.ndarray, batch: RowBatch, counts: np.ndarray
) -> None:
    """Count each row in the (entry,) ``counts``, at its mask for each term.

    A term has an entry for each mask, from its place in ``starts`` on. The mask that counts is
    that at the right child of the term's split.
    """
    for number in range(len(terms)):
        term = terms[number]
        _pass_split(trees, term, batch)
        masks = batch.masks[term.depth + 1, _RIGHT]
        term_counts = counts[starts[number] : starts[number + 1]]
        for row in range(len(masks)):
            term_counts[masks[row]] += 1


@kernel
def fill_tables(
    terms: np.ndarray, counts: np.ndarray, n_rows: int, room: TermRoom, tables: Tables
) -> None:
    """Fill the tables from the (entry,) counts of the masks in a background of so many rows.

    A term has an entry for each mask, from its place in ``starts`` on. A unit's share of a term
    is an entry of ``gains`` less one of ``losses``. ``room`` is scratch space, whose ``shares``
    are the fractions of the background that have each mask.
    """
    for number in range(len(terms)):
        start, end = tables.starts[number], tables.starts[number + 1]
        n_masks = end - start
        failed_slots = 0
        for mask in range(n_masks):
            room.shares[mask] = counts[start + mask] / n_rows
            failed_slots |= mask * (room.shares[mask] > 0)
        tables.failed_slots[number] = failed_slots
        _solve_term(terms[number].n_slots, room)
        for mask in range(n_masks):
            passed_slots = n_masks - 1 - mask
            tables.gains[start + mask] = room.gains[passed_slots]
            tables.losses[start + mask] = room.losses[passed_slots]


@kernel
def add_values(
    trees: PackedTrees,
    terms: np.ndarray,
    steps: np.ndarray,
    is_tree_needed: np.ndarray,
    tables: Tables,
    batch: RowBatch,
    values: np.ndarray,
) -> None:
    """Add the Shapley values of terms with (term,) steps to one output's (unit, row) ``values``.

    Nearly all the time goes in giving each row the values of its mask. So a term is *carried* down
    to the next where it can be: its values are added to that one's, and the rows get both at once.

    A term's step is what it adds for a row that reaches its split's right child. ``tables`` sums up
    the background, and a formula is one term's part of it.
    """
    most_masks = batch.value_of_mask.shape[1]
    for number in range(len(terms)):
        term = terms[number]
        if not is_tree_needed[term.tree]:
            continue
        _pass_split(trees, term, batch)
        batch.unit_of_slot[term.slot] = term.unit
        start, end = tables.starts[number], tables.starts[number + 1]
        formula = _Formula(
            steps[number],
            tables.gains[start:end],
            tables.losses[start:end],
            tables.failed_slots[number],
        )
        n_masks = end - start
        if n_masks > most_masks:
            _add_row_by_row(term, formula, batch, values)
            continue
        for slot in range(term.n_slots):
            value_of_mask, bit = batch.value_of_mask[slot], uint32(1 << slot)
            for mask in range(n_masks):
                value_of_mask[mask] += _value(formula, uint32(mask), bit)
        _carry_or_add(terms, number, batch, values)


@kernel_step
def _carry_or_add(terms: np.ndarray, number: int, batch: RowBatch, values: np.ndarray) -> None:
    """Pass a term's ``value_of_mask`` on to the next term if it can be, or else to the rows.

    That is (slot, mask) Shapley values, and ``values`` is the rows' (unit, row) sums. The next
    term may have one slot more, and so needs room for twice the masks.
    """
    term = terms[number]
    has_room = 2 << term.n_slots <= batch.value_of_mask.shape[1]
    if has_room and _can_be_carried(terms, number):
        _carry_down(term, terms[number + 1].side, batch.value_of_mask)
    else:
        _add_by_mask(term, batch, values)


@kernel_step
def _value(formula: _Formula, mask: int, bit: int) -> float:
    """Return the part of a term's step that goes to the unit with this bit, for a row's mask.

    The step is what the term adds for a row that reaches its split's right child. ``gains`` and
    ``losses`` are the background's tables by mask, and ``failed_slots`` has a bit for each slot
    that some row of the background fails.
    """
    share = formula.gains[mask] - formula.losses[uintp(mask | bit)]
    # If the row passes as all the background does, the share must be 0 and not rounding.
    is_ever_failed = ((mask | formula.failed_slots) & bit) != 0
    return formula.step * share if is_ever_failed else 0.0


@kernel_step
def _add_row_by_row(
    term: np.record, formula: _Formula, batch: RowBatch, values: np.ndarray
) -> None:
    """Work out a term's Shapley values for each row, and add them to the (unit, row) ``values``.

    ``formula`` is the term's part of the background's tables.
    """
    masks = batch.masks[term.depth + 1, _RIGHT]
    for slot in range(term.n_slots):
        unit_values, bit = values[batch.unit_of_slot[slot]], uint32(1 << slot)
        for row in range(len(masks)):
            unit_values[row] += _value(formula, masks[row], bit)


@kernel_step
def _add_by_mask(term: np.record, batch: RowBatch, values: np.ndarray) -> None:
    """Give each row the Shapley values of its mask for a term, and clear them for the next.

    They are taken from the batch's (slot, mask) ``value_of_mask``, and added to the (unit, row)
    ``values``.
    """
    masks = batch.masks[term.depth + 1, _RIGHT]
    for slot in range(term.n_slots):
        unit_values, value_of_mask = values[batch.unit_of_slot[slot]], batch.value_of_mask[slot]
        for row in range(len(masks)):
            unit_values[row] += value_of_mask[masks[row]]
        for mask in range(1 << term.n_slots):
            value_of_mask[mask] = 0


@kernel_step
def _can_be_carried(terms: np.ndarray, number: int) -> bool:
    """Return whether a row's mask for the next term also tells its mask for this one."""
    if number + 1 == len(terms):
        return False
    term, below = terms[number], terms[number + 1]
    is_child = below.depth == term.depth + 1
    has_new_slot = below.n_slots > term.n_slots
    # The two sides of a split differ in just its bit, unless a split further up set that already.
    return is_child and has_new_slot and (below.side == _RIGHT or term.is_new_unit != 0)


@kernel_step
def _carry_down(term: np.record, side: int, value_of_mask: np.ndarray) -> None:
    """Turn a term's (slot, mask) values into the same values by the masks of a child's term.

    The child lies on this ``side``, and has one slot more, so its masks are those that pass that
    slot and then those that fail it. On the left, the bit of the term's own slot is flipped.
    """
    n_masks = 1 << term.n_slots
    flipped_bit = 0 if side == _RIGHT else 1 << term.slot
    for slot in range(term.n_slots):
        passing, failing = value_of_mask[slot, :n_masks], value_of_mask[slot, n_masks:]
        for mask in range(n_masks):
            failing[mask] = passing[uintp(mask ^ flipped_bit)]
        for mask in range(n_masks):  # The child's own slot makes no difference to them.
            passing[mask] = failing[mask]


@kernel
def add_weighted_shares(
    trees: PackedTrees,
    terms: np.ndarray,
    steps: np.ndarray,
    is_tree_needed: np.ndarray,
    donors: WeightedDonors,
    batch: RowBatch,
    values: np.ndarray,
) -> None:
    """Add the rows' shares against a few weighted donors to one output's (unit, row) ``values``.

    The donors are the batch's last rows, and their weights are (unit, donor). A term's step is
    what it adds for a row that reaches its split's right child. A pairing is a donor's mask and
    a row's with no bit in common, and ``donors.shares`` has each slot's share of the step for
    it.
    """
    first_donor = values.shape[1] - donors.weights.shape[1]
    for number in range(len(terms)):
        term = terms[number]
        if not is_tree_needed[term.tree]:
            continue
        _pass_split(trees, term, batch)
        batch.unit_of_slot[term.slot] = term.unit
        masks = batch.masks[term.depth + 1, _RIGHT, first_donor:]
        step, n_pairings, weight_of_mask = steps[number], 3**term.n_slots, donors.weight_of_mask
        for slot in range(term.n_slots):
            weights = donors.weights[batch.unit_of_slot[slot]]
            for mask in range(len(weight_of_mask)):
                weight_of_mask[mask] = 0
            for donor in range(len(masks)):
                weight_of_mask[masks[donor]] += weights[donor]
            value_of_mask, shares = batch.value_of_mask[slot], donors.shares[slot]
            for pairing in range(n_pairings):
                weight = weight_of_mask[donors.donor_masks[pairing]]
                value_of_mask[donors.row_masks[pairing]] += step * weight * shares[pairing]
        _carry_or_add(terms, number, batch, values)


@kernel_step
def _solve_term(n_slots: int, room: TermRoom) -> None:
    """Work out one term's two tables, ``gains`` and ``losses``, in the scratch space ``room``.

    Each array has an entry for each set of slots, known by its bits. ``shares`` starts as the
    fraction of the background that fails just that set, and becomes the fraction that fails
    nothing outside it. The tables sum this, times Shapley's weights for a set's size, over
    subsets. For a row that passes a set, a unit's share of the term is the gain there, less the
    loss at that set without the unit.
    """
    n_sets = 1 << n_slots
    shares, gains, losses = room.shares[:n_sets], room.gains[:n_sets], room.losses[:n_sets]
    _sum_over_subsets(shares)
    weights = room.order_weights[n_slots]
    for slots in range(len(shares)):
        size = room.set_sizes[slots]
        gains[slots] = weights[size] * shares[slots]
        losses[slots] = (weights[size] + weights[size + 1]) * shares[slots]
    _sum_over_subsets(gains)
    _sum_over_subsets(losses)


@kernel_step
def _pass_split(trees: PackedTrees, term: np.record, batch: RowBatch) -> None:
    """Write the rows' masks at both children of a term's split.

    ``batch.masks`` is (depth, side, row). A row fails the split's slot on the side that it does
    not take. A chained split is one on categories.
    """
    goes_left = batch.goes_left
    if trees.is_chained[term.split]:
        _test_categories(trees, term.split, batch)
    else:
        split = trees.splits[term.split]
        lane, threshold = batch.lanes[split.lane], split.threshold
        for row in range(len(lane)):
            goes_left[row] = lane[row] <= threshold

    bit = uint32(1 << term.slot)
    at_split = batch.masks[term.depth, term.side]
    at_left, at_right = batch.masks[term.depth + 1, _LEFT], batch.masks[term.depth + 1, _RIGHT]
    for row in range(len(at_split)):
        at_left[row] = at_split[row] | (bit * (not goes_left[row]))
        at_right[row] = at_split[row] | (bit * goes_left[row])


@kernel_step
def _test_categories(trees: PackedTrees, first_link: int, batch: RowBatch) -> None:
    """Set ``goes_left`` for a split on categories, which `with_categories` wrote as a chain.

    Runs of codes go right and left in turn, so a code goes left if an odd number of the chain's
    thresholds lie above it.
    """
    column, first_link_takes_missing = divmod(trees.splits[first_link].lane, LANES_PER_COLUMN)
    codes = batch.lanes[column * LANES_PER_COLUMN]  # in which a missing value is NaN
    missing_left = not first_link_takes_missing  # as that link leads to the right child
    for row in range(len(codes)):
        batch.goes_left[row] = missing_left & np.isnan(codes[row])
    link = first_link
    while True:
        threshold = trees.splits[link].threshold
        for row in range(len(codes)):
            batch.goes_left[row] ^= codes[row] <= threshold
        if not trees.is_chained[link]:
            return
        link = trees.splits[link].children[_RIGHT]


@kernel_step
def _sum_over_subsets(by_set: np.ndarray) -> None:
    """Replace the entry of each set of bits by the sum of the entries of all its subsets."""
    bit = 1
    while bit < len(by_set):
        for number in range(len(by_set) // 2):  # of a set among those without the bit
            without_bit = number + (number & -bit)
            by_set[uintp(without_bit + bit)] += by_set[uintp(without_bit)]
        bit *= 2
