"""One description of a tree model, whichever library fitted it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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
