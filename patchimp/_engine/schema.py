"""The variables of a result before they have values, and the regions that tasks fill."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import TypeAlias

import numpy as np

from patchimp._engine.fold_array import FoldArray
from patchimp._methods.question import Variables

Region: TypeAlias = dict[str, slice]  # of the result, along the dimensions that are cut
Chunks: TypeAlias = dict[str, int]  # the size of a region, along each dimension that is cut


@dataclass(frozen=True)
class Schema:
    variables: Variables
    sizes: Mapping[str, int]  # of every dimension
    large: Sequence[str]  # the variables that a run with ``out`` never holds whole
    # For large variables that are kept in memory as a `FoldArray`, the points of each model.
    kept_points: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)

    @property
    def large_bytes(self) -> int:
        """The size of the large variables, which a run with ``out`` never holds whole."""
        return sum(prod(self.shape(name)) * self.dtype(name).itemsize for name in self.large)

    def dims(self, name: str) -> tuple[str, ...]:
        dims, _ = self.variables[name]
        return dims

    def dtype(self, name: str) -> np.dtype:
        _, dtype = self.variables[name]
        return np.dtype(dtype)

    def index(self, name: str, region: Region) -> tuple[slice, ...]:
        """Return the index that takes a region from a whole variable."""
        return tuple(region.get(dim, slice(None)) for dim in self.dims(name))

    def shape(self, name: str, region: Region | None = None) -> tuple[int, ...]:
        """Return the shape of a variable, or of one region of it."""
        cuts = zip(self.dims(name), self.index(name, region or {}), strict=True)
        return tuple(len(range(self.sizes[dim])[cut]) for dim, cut in cuts)

    def empty(self, name: str) -> np.ndarray | FoldArray:
        """Make room in memory for the whole of a variable.

        One that has ``kept_points`` takes room for only each model's own points.
        """
        shape, dtype = self.shape(name), self.dtype(name)
        if name not in self.kept_points:
            return np.empty(shape, dtype)
        return FoldArray(shape, dtype, self.dims(name).index("point"), self.kept_points[name])

    def regions(self, chunks: Chunks) -> list[Region]:
        """Cut the result into regions, given their size by dimension. The last varies fastest."""
        cuts_by_dim = []
        for dim, step in chunks.items():
            size = self.sizes[dim]
            cuts_by_dim.append([slice(low, min(low + step, size)) for low in range(0, size, step)])
        return [dict(zip(chunks, cuts, strict=True)) for cuts in product(*cuts_by_dim)]

    def names_in(self, region: Region) -> list[str]:
        """Name the variables that a region gives.

        A variable that lacks a dimension comes from the first region along that dimension.
        """
        later_dims = {dim for dim, cut in region.items() if cut.start > 0}
        return [name for name in self.variables if later_dims.issubset(self.dims(name))]

    def shaped(self, region: Region, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Give a region's values the shapes and dtypes that their variables declare."""
        shaped = {}
        for name in self.names_in(region):
            in_shape = np.reshape(values[name], self.shape(name, region))
            shaped[name] = in_shape.astype(self.dtype(name), copy=False)
        return shaped
