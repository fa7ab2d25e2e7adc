"""Where each feature is moved to: the edges of its bins, or its classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.centres import centre_values
from patchimp._inputs.parts import as_index
from patchimp._methods.effects.curve import bin_numbers
from patchimp._methods.study import Study

MOST_EDGES = 1000


@dataclass(frozen=True)
class ValueGrid:
    channels: tuple[str, ...]
    edges: np.ndarray  # in the layer's units, or the numbers of its classes
    labels: Sequence[str] = ()  # of its classes, if it has any
    in_classes: Mapping[str, Any] = field(default_factory=dict)  # each channel's value in each


class ValueGrids:
    """From the points of all models, so that the curves of folds line up."""

    def __init__(self, study: Study, bins: int) -> None:
        parts = [part for bound in study.models for part in bound.inputs.parts]
        # A channel's position in each array that holds it; None where it is a column.
        self._places: dict[str, dict[str, int | None]] = {}
        for part in parts:
            for number, channel in enumerate(part.channels):
                position = None if part.positions is None else int(part.positions[number])
                self._places.setdefault(channel, {})[part.source] = position
        self.values, classes = centre_values(study.store, parts, study.features, study.points)
        self.values[np.isinf(self.values)] = np.nan
        if groups := [n for n, own in study.features.items() if len(own) > 1 and n not in classes]:
            raise PatchimpError(
                f"An effect is drawn against a feature's value, but {listing(groups)} holds "
                "several layers, and so has no single value. Drop `groups`, or choose other "
                "`features`."
            )
        weights = study.targets.weights[study.points]
        self.of = [
            self._classes(study, name, values, classes[name])
            if name in classes
            else _numbers(channels, values, weights, bins)
            for (name, channels), values in zip(study.features.items(), self.values, strict=True)
        ]

    def _classes(self, study: Study, name: str, codes: np.ndarray, labels: list[str]) -> ValueGrid:
        if len(labels) > MOST_EDGES:
            raise PatchimpError(
                f"{name!r} has {len(labels):,} classes, and the limit is {MOST_EDGES:,}. If it is "
                "a quantity or a date, convert it to numbers; or choose other `features`."
            )
        channels = study.features[name]
        if len(channels) > 1:
            in_classes: dict[str, Any] = dict(zip(channels, np.eye(len(labels)), strict=False))
        elif (array := study.arrays[next(iter(self._places[channels[0]]))]).ndim > 1:
            in_classes = {channels[0]: np.array(labels, np.int64)}  # a raster of codes
        else:
            examples = study.points[np.unique(codes, return_index=True)[1][: len(labels)]]
            in_classes = {channels[0]: array[examples]}
        return ValueGrid(channels, np.arange(float(len(labels))), labels, in_classes)

    def at_edges(
        self, rows: Mapping[str, Any], points: np.ndarray, features: Sequence[int]
    ) -> dict[str, Any]:
        """Some points' rows with these features at their bins' lower edges, and then the upper."""
        moved = {
            name: _repeated(own, np.tile(np.arange(len(own)), 2)) for name, own in rows.items()
        }
        values = self.values[features][:, points]
        ends = np.full((2, *values.shape), np.nan)
        in_arrays: dict[str, dict[int, int]] = {}
        for number, (feature, own) in enumerate(zip(features, values, strict=True)):
            grid = self.of[feature]
            below = bin_numbers(grid.edges, own)
            ends[:, number] = np.where(np.isnan(own), own, grid.edges[[below, below + 1]])
            for source, position in self._places[grid.channels[0]].items():
                if position is None:
                    moved[source] = _like(moved[source], ends[:, number].ravel())
                else:
                    in_arrays.setdefault(source, {})[position] = number
        for source, numbers in in_arrays.items():
            cells = moved[source].reshape(2, len(points), moved[source].shape[1], -1)
            index, own = as_index(np.array([*numbers])), [*numbers.values()]
            # In two steps, so that the centre lands on the edge to the last bit.
            cells[:, :, index] -= np.nan_to_num(values[own].T[..., None]).astype(cells.dtype)
            cells[:, :, index] += np.nan_to_num(ends[:, own].mT[..., None]).astype(cells.dtype)
        return moved

    def in_classes(self, rows: Mapping[str, Any], features: Sequence[int]) -> dict[str, Any]:
        """A row for each class of some features that have equally many, with every cell in it."""
        first = np.zeros(len(self.of[features[0]].labels), np.intp)
        made = {name: _repeated(own, first) for name, own in rows.items()}
        for feature in features:
            for channel, values in self.of[feature].in_classes.items():
                for source, position in self._places[channel].items():
                    if position is not None:
                        made[source][:, position].T[...] = values
                    elif pd.api.types.is_numeric_dtype(made[source].dtype):
                        made[source] = _like(made[source], values)
                    else:
                        made[source] = values
        return made


def _numbers(
    channels: tuple[str, ...], values: np.ndarray, weights: np.ndarray, bins: int
) -> ValueGrid:
    known = ~np.isnan(values) & (weights > 0)
    edges, number = np.unique(values[known], return_inverse=True)
    if np.array_equal(edges, [0, 1]):  # a mask, whose cells a shift would take to -1 or 2
        return ValueGrid(channels, edges, ["0", "1"], {channels[0]: edges})
    if len(edges) > bins + 1:
        # Each edge is a value that occurs, so whole numbers stay whole, and ties merge bins.
        below = np.bincount(number, weights[known]).cumsum()
        wanted = (below[-1] - weights[known].min()) * np.linspace(0, 1, bins + 1)[:-1]
        edges = np.union1d(edges[np.searchsorted(below, wanted)], edges[-1])
    return ValueGrid(channels, edges)


def _repeated(values: Any, rows: np.ndarray) -> Any:
    """A copy of some rows, in which an array can hold any number."""
    taken = values[rows]
    if taken.ndim == 1:
        return taken
    return np.ascontiguousarray(taken, np.promote_types(taken.dtype, np.float32))


def _like(column: Any, numbers: np.ndarray) -> Any:
    """In a column's own dtype, which a pipeline may select by."""
    if isinstance(column, np.ndarray):
        return np.where(np.isnan(numbers), column, numbers).astype(column.dtype)
    return pd.array(numbers, column.dtype)
