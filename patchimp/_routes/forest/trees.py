"""One description of a tree model, whichever library fitted it, and its packed form for kernels.

Each column of the model's table reaches the kernels twice, as two *lanes*. A missing value is NaN
in the even lane, and so goes right at any split. It is minus infinity in the odd lane, and so goes
left. A split reads the lane that sends missing values its way, and needs no test for them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from patchimp._routes.preparation import Estimator, Table, as_numbers
from patchimp._routes.rounding import GRID_BITS

LANES_PER_COLUMN = 2
NO_CHILD = -1
# The children are the numbers of the left node and the right node.
SPLIT = np.dtype([("threshold", "f8"), ("lane", "u4"), ("children", "u4", 2)])


class Tree(NamedTuple):
    """Arrays by node, the root first. A value at or below the threshold goes left."""

    left: np.ndarray  # the left child; negative at a leaf
    right: np.ndarray
    column: np.ndarray  # that the split tests
    threshold: np.ndarray
    missing_left: np.ndarray  # whether a missing value goes left
    leaf_values: np.ndarray  # (node, output), read only at the leaves
    first_output: int = 0  # where its outputs start among the forest's, such as its class
    chained_nodes: Sequence[int] = ()  # whose right child is the next link of a chain


@dataclass(frozen=True)
class Forest:
    """Trees whose leaves are summed, and what the model does before and after them."""

    trees: Sequence[Tree]
    sums_to_raw_output: Callable[[np.ndarray], object]  # from (row, output) to what it returns
    comparison_dtype: type[np.floating]  # to which the model rounds a value before comparing it
    takes_missing: bool = True
    transformer: Estimator = None  # one of scikit-learn's, which the model runs first
    table_to_numbers: Callable[[Table], np.ndarray] = as_numbers  # codes any categories
    has_link: bool = True  # whether `sums_to_raw_output` may do more than scale and shift
    # If that is a logistic function of each sum, the log odds that a unit of the sum adds.
    log_odds_per_sum: float | None = None
    has_output_per_tree: bool = False  # if so, the trees are not added to one another
    # Whether `sum_own_leaves` is much quicker than the model, and differs only in the last bits.
    is_slow_to_predict: bool = False


def codes_in(bitset: np.ndarray) -> list[int]:
    """Return the category codes in a bitset: the positions of the set bits in its 32-bit words."""
    bits = (bitset[:, None] >> np.arange(32)) & 1
    return np.flatnonzero(bits).tolist()


class _TreeNode(NamedTuple):
    """One node's entries in the arrays of a `Tree`."""

    left: int
    right: int
    column: int
    threshold: float
    missing_left: bool


def with_categories(tree: Tree, left_codes: Mapping[int, Sequence[int]]) -> Tree:
    """Return the tree with each split on categories rewritten as a chain of thresholds.

    ``left_codes`` has, for each such node, the category codes that go left. Each link of a chain
    sends the next run of codes to one of the split's two children, and all higher codes onwards.
    """
    if not left_codes:
        return tree
    node_arrays = tree.left, tree.right, tree.column, tree.threshold, tree.missing_left
    node_lists = [array.tolist() for array in node_arrays]
    nodes = [_TreeNode(*entries) for entries in zip(*node_lists, strict=True)]
    chained_nodes = []
    for node_number, codes in left_codes.items():
        first_link, *further_links = _chain(nodes[node_number], codes, first_free=len(nodes))
        nodes[node_number] = first_link
        chained_nodes += [node_number, *range(len(nodes), len(nodes) + len(further_links) - 1)]
        nodes += further_links
    left, right, column, threshold, missing_left = map(np.array, zip(*nodes, strict=True))
    unchanged_fields = tree.leaf_values, tree.first_output
    return Tree(left, right, column, threshold, missing_left, *unchanged_fields, chained_nodes)


def _chain(split: _TreeNode, left_codes: Sequence[int], first_free: int) -> list[_TreeNode]:
    """Return the splits on thresholds that together send these codes left, and all others right.

    The first is to take the split's place, and the others the positions from ``first_free`` on.

    They form a chain: each link sends one run of codes to a child, and higher codes onwards.
    """
    # These are the codes at which a run of left codes starts, or has just ended.
    run_boundaries = (
        np.setxor1d(left_codes, np.add(left_codes, 1)) if left_codes else np.full(2, np.inf)
    )
    links = []
    for link_number, threshold in enumerate(np.nextafter(run_boundaries, -np.inf)):
        run_goes_left = link_number % 2 == 1  # of the run of codes just below this boundary
        child = split.left if run_goes_left else split.right
        is_last = link_number == len(run_boundaries) - 1
        onwards = split.right if is_last else first_free + link_number
        takes_missing = run_goes_left == split.missing_left
        links.append(_TreeNode(child, onwards, split.column, threshold, takes_missing))
    return links


class PackedTrees(NamedTuple):
    """All the trees in flat arrays. Nodes are numbered splits first, then leaves."""

    splits: np.ndarray  # of SPLIT
    leaves: np.ndarray  # (leaf, output of one tree)
    roots: np.ndarray  # (tree,) node numbers
    first_outputs: np.ndarray  # (tree,) where its outputs start among the forest's
    is_chained: np.ndarray  # (split,) whether its right child is the next link of its chain

    @property
    def n_sums(self) -> int:
        """The number of sums of leaves that a row has."""
        return int(self.first_outputs.max()) + self.leaves.shape[1]


def pack(trees: Sequence[Tree]) -> PackedTrees:
    """Number the nodes of all the trees together, and gather them in flat arrays.

    Splits are numbered first, and then leaves. A split is chained if it is a link in a chain of
    thresholds that stands for one split on categories.
    """
    n_splits = sum(int(np.count_nonzero(tree.left >= 0)) for tree in trees)
    splits = np.empty(n_splits, SPLIT)
    is_chained = np.zeros(n_splits, bool)
    leaves_by_tree, roots = [], []
    next_split, next_leaf = 0, n_splits
    for tree in trees:
        split_nodes = np.flatnonzero(tree.left >= 0)
        leaf_nodes = np.flatnonzero(tree.left < 0)
        packed_number = np.empty(len(tree.left), np.uint32)
        packed_number[split_nodes] = np.arange(next_split, next_split + len(split_nodes))
        packed_number[leaf_nodes] = np.arange(next_leaf, next_leaf + len(leaf_nodes))

        tree_splits = splits[next_split : next_split + len(split_nodes)]
        even_lanes = LANES_PER_COLUMN * tree.column[split_nodes]
        tree_splits["lane"] = even_lanes + tree.missing_left[split_nodes]
        tree_splits["threshold"] = tree.threshold[split_nodes]
        tree_splits["children"][:, 0] = packed_number[tree.left[split_nodes]]
        tree_splits["children"][:, 1] = packed_number[tree.right[split_nodes]]
        is_chained[packed_number.take(np.array(tree.chained_nodes, np.intp))] = True
        leaves_by_tree.append(tree.leaf_values.take(leaf_nodes, axis=0))
        roots.append(packed_number[0])
        next_split += len(split_nodes)
        next_leaf += len(leaf_nodes)
    first_outputs = np.array([tree.first_output for tree in trees], np.uint32)
    leaves = _exactly_summable(leaves_by_tree)
    return PackedTrees(splits, leaves, np.array(roots), first_outputs, is_chained)


def _exactly_summable(leaves_by_tree: Sequence[np.ndarray]) -> np.ndarray:
    """Join the trees' (leaf, output) values, rounded just enough for their sums to be exact.

    Rows that reach the same leaves then tie, whatever they were swapped from. Otherwise rounding
    would rank them by their unswapped prediction, and bias the AUC.
    """
    largest_sum = sum(np.abs(leaves, dtype=float).max(axis=0) for leaves in leaves_by_tree)
    _, exponent = np.frexp(largest_sum)
    grid_step = np.ldexp(1.0, exponent - GRID_BITS)
    leaves_in_steps = np.rint(np.concatenate(leaves_by_tree) / grid_step)
    return np.ascontiguousarray(leaves_in_steps * grid_step)


def as_lanes(table: np.ndarray, comparison_dtype: type[np.floating]) -> np.ndarray:
    """Return a (row, column) table as (row, lane), with each value rounded as the model does."""
    with np.errstate(over="ignore"):
        rounded = table.astype(comparison_dtype)
    lanes = np.empty((*rounded.shape, LANES_PER_COLUMN))
    lanes[..., 0] = rounded
    lanes[..., 1] = np.where(np.isnan(rounded), -np.inf, rounded)
    return lanes.reshape(len(lanes), -1)
