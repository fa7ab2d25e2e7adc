"""One description of a tree model, whichever library fitted it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from patchimp._routes.preparation import as_numbers

SPLIT = np.dtype([("threshold", "f8"), ("column", "u4"), ("children", "u4", 2)])


class Tree(NamedTuple):
    """Arrays by node, the root first. A value at or below the threshold goes left."""

    left: np.ndarray  # negative at a leaf
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    values: np.ndarray  # (node, output), read only at the leaves
    first_output: int = 0  # a boosted tree adds to one class


@dataclass(frozen=True)
class Forest:
    """Trees whose leaves are summed."""

    trees: Sequence[Tree]
    finish: Callable[[np.ndarray], Any]  # (row, output) sums -> what the model returns
    precision: type[np.floating]  # of the values that it compares
    takes_missing: bool = True
    encode: Callable[[Any], np.ndarray] = as_numbers  # the model's table -> the trees' features
    transformer: Any = None  # one of scikit-learn's, which the model runs first
    has_link: bool = True  # `finish` may do more than scale and shift
    is_sum: bool = True  # if not, each tree is an output of its own


def codes_in(bitset: np.ndarray) -> list[int]:
    """The bits that are set in some 32-bit words."""
    return np.flatnonzero(bitset[:, None] >> np.arange(32) & 1).tolist()


def with_categories(tree: Tree, going_left: Mapping[int, Sequence[int]]) -> Tree:
    """Turn each split on a set of codes into a chain of thresholds that share its children."""
    if not going_left:
        return tree
    columns = tree.left, tree.right, tree.feature, tree.threshold, tree.missing_left
    nodes = list(zip(*(column.tolist() for column in columns), strict=True))
    for node, codes in going_left.items():
        inside, outside, feature, _, missing_inside = nodes[node]
        edges = np.setxor1d(codes, np.add(codes, 1)) if codes else np.full(2, np.inf)
        chain = [node, *range(len(nodes), len(nodes) + len(edges) - 1), outside]
        nodes += nodes[:1] * (len(edges) - 1)
        for step, threshold in enumerate(np.nextafter(edges, -np.inf)):
            is_inside = step % 2  # the stretch of codes below this edge
            child = inside if is_inside else outside
            takes_missing = is_inside == missing_inside
            nodes[chain[step]] = child, chain[step + 1], feature, threshold, takes_missing
    left, right, feature, threshold, missing_left = map(np.array, zip(*nodes, strict=True))
    return Tree(left, right, feature, threshold, missing_left, tree.values, tree.first_output)


class PackedTrees(NamedTuple):
    """All the trees in flat arrays. Nodes are numbered splits first, then leaves.

    Each feature has two columns. A missing value is NaN in the even one, and so goes right, and
    minus infinity in the odd one, and so goes left.
    """

    splits: np.ndarray
    leaves: np.ndarray  # (leaf, output)
    roots: np.ndarray
    first_outputs: np.ndarray


def pack(trees: Sequence[Tree]) -> PackedTrees:
    inner = [np.flatnonzero(tree.left >= 0) for tree in trees]
    splits = np.empty(sum(map(len, inner)), SPLIT)
    leaves, roots = [], []
    next_split, next_leaf = 0, len(splits)
    for tree, nodes in zip(trees, inner, strict=True):
        ends = np.flatnonzero(tree.left < 0)
        number = np.empty(len(tree.left), np.uint32)
        number[nodes] = np.arange(next_split, next_split + len(nodes))
        number[ends] = np.arange(next_leaf, next_leaf + len(ends))
        own = splits[next_split : next_split + len(nodes)]
        own["threshold"] = tree.threshold[nodes]
        own["column"] = 2 * tree.feature[nodes] + tree.missing_left[nodes]
        own["children"][:, 0] = number[tree.left[nodes]]
        own["children"][:, 1] = number[tree.right[nodes]]
        leaves.append(tree.values.take(ends, axis=0))
        roots.append(number[0])
        next_split, next_leaf = next_split + len(nodes), next_leaf + len(ends)
    first_outputs = np.array([tree.first_output for tree in trees], np.uint32)
    return PackedTrees(splits, _exactly_summable(leaves), np.array(roots), first_outputs)


def _exactly_summable(leaves: Sequence[np.ndarray]) -> np.ndarray:
    """Round the leaves to the finest grid on which no sum over the trees is rounded.

    Rows that reach the same leaves then tie, whatever they were swapped from. Otherwise rounding
    would rank them by their unswapped prediction, and bias the AUC.
    """
    reach = sum(np.abs(values, dtype=float).max(axis=0) for values in leaves)
    step = np.ldexp(1.0, np.frexp(reach)[1] - 51)
    return np.ascontiguousarray(np.rint(np.concatenate(leaves) / step) * step)
