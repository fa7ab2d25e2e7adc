"""What the models read, at the background points and at any cells of the map."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import OWN_NAME, crs_wkt
from patchimp._core.errors import PatchimpError, unknown
from patchimp._inputs.parts import Part, read_parts
from patchimp._maps.area import Area
from patchimp._maps.matching import dated_layers, matched_columns, matched_patches
from patchimp._maps.patches import Patches
from patchimp._maps.scan import scan
from patchimp._rasters.grid import reproject

Values = dict[str, Any]  # of each array and column, as in a `Pool`


class CellBatch(NamedTuple):
    covered: int  # how many of a tile's cells, with those that have no value
    cells: np.ndarray  # the numbers in the tile of those that have any
    values: Values
    is_whole: np.ndarray  # whether the rasters give all of each one's patches


class Covariates:
    """Each array or column comes from the rasters, from a cell's location, or from a constant."""

    def __init__(
        self,
        store: xr.Dataset,
        covers: Mapping[str, Part],
        rows: np.ndarray,
        rasters: Any,
        constants: Any,
        time: Any,
    ) -> None:
        columns = {part.channels[0]: name for name, part in covers.items() if part.is_column}
        self.patches = {
            name: matched_patches(store, part, rasters, time)
            for name, part in covers.items()
            if not part.is_column
        }
        self.covers, self.time = covers, time
        self.is_dated = any(dated_layers(store, part) for part in covers.values())
        self.background = dict(
            zip(covers, read_parts(store, [*covers.values()], rows), strict=True)
        )
        self.constants = _checked_constants(constants, columns, self.background)
        left = {name: key for name, key in columns.items() if key not in self.constants}
        self.axis_of_key = {
            key: at for key in left.values() if (at := _axis(store, key)) is not None
        }
        self.crs = crs_wkt(store)
        self.key_of_layer = {name: key for name, key in left.items() if key not in self.axis_of_key}
        values = {name: self.background[key] for name, key in self.key_of_layer.items()}
        self.tables = matched_columns(store, values, rasters, rows) if values else []
        if not self.from_rasters:
            raise PatchimpError(
                "The models read no layer of the rasters, so nothing can be mapped."
            )
        self.dtypes = {name: own.dtype for name, own in self.background.items()}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"background": None}

    @property
    def from_rasters(self) -> list[Patches]:
        """All that is read from rasters. The first has the map's grid."""
        return [*self.patches.values(), *self.tables]

    def scan(self, area: Area, to_resume: bool, progress: bool | None) -> dict[str, str]:
        """Search the layers for stray nodata codes, and return their checksums."""
        known = [
            dict(zip(patches.channels, self.background[name].swapaxes(0, 1), strict=True))
            for name, patches in self.patches.items()
        ]
        for table in self.tables:
            known.append({own: self.background[self.key_of_layer[own]] for own in table.channels})
        sums: dict[str, str] = {}
        masked = []
        for patches, values in zip(self.from_rasters, known, strict=True):
            if to_resume or patches.layers.searched or patches.layers.classes:
                patches, checksums = scan(patches, area, values, progress)
                sums |= {layer: sums.get(layer, "") + own for layer, own in checksums.items()}
            masked.append(patches)
        self.tables = masked[len(self.patches) :]
        self.patches = dict(zip(self.patches, masked, strict=False))
        return sums

    def batches(self, tile: Area, size: int) -> Iterator[CellBatch]:
        cutters = [patches.cutter(*patches.cells(tile)) for patches in self.from_rasters]
        rows, cols = tile.cells()
        for cells in np.array_split(np.arange(tile.size), -(-tile.size // size)):
            count, cut = len(cells), [cutter(cells) for cutter in cutters]
            centres = [own[:, :, own.shape[2] // 2, own.shape[3] // 2] for own in cut]
            if (is_empty := np.all([np.isnan(own).all(axis=1) for own in centres], axis=0)).any():
                cells, cut = cells[~is_empty], [own[~is_empty] for own in cut]
            values: Values = dict(zip(self.patches, cut, strict=False))
            for table, own in zip(self.tables, cut[len(self.patches) :], strict=True):
                for name, column in zip(table.channels, own[:, :, 0, 0].T, strict=True):
                    key = self.key_of_layer[name]
                    values[key] = _as_column(column, self.dtypes[key])
            if self.axis_of_key:
                xy = tile.grid.to_world(rows[cells] + 0.5, cols[cells] + 0.5)
                xy = reproject(*xy, tile.grid.crs, self.crs)
                values |= {key: xy[axis] for key, axis in self.axis_of_key.items()}
            values |= {key: own.repeat(len(cells)) for key, own in self.constants.items()}
            lacks = np.any([np.isnan(own).any(axis=(1, 2, 3)) for own in cut], axis=0)
            yield CellBatch(count, cells, values, ~lacks)


def _axis(store: xr.Dataset, key: str) -> int | None:
    """Whether a column holds the points' eastings (0) or northings (1)."""
    for axis, name in enumerate("xy"):
        is_named = store[key].attrs.get(OWN_NAME, key) in (name, store.attrs.get(f"{name}_column"))
        if is_named and name in store.variables and np.array_equal(store[key], store[name]):
            return axis
    return None


def _checked_constants(constants: Any, columns: Mapping[str, str], background: Values) -> Values:
    """Each as a column of one value."""
    if not isinstance(constants := {} if constants is None else constants, Mapping):
        raise PatchimpError(
            f"`constants` must map columns to values, as {{'depth': 0.15}}, not {constants!r:.80}."
        )
    checked = {}
    for name, value in constants.items():
        if name not in columns:
            raise unknown("column of the models in `constants`", name, columns)
        met = pd.Series(background[columns[name]])
        if pd.api.types.is_numeric_dtype(met):
            if not isinstance(value, Real | np.bool_) or not np.isfinite(float(value)):
                raise PatchimpError(f"The constant {name!r} must be a number, not {value!r:.80}.")
            checked[columns[name]] = _as_column(np.array([value], float), met.dtype)
            continue
        if isinstance(met.dtype, pd.CategoricalDtype) and value not in list(met.cat.categories):
            raise unknown(f"class of {name!r}", value, met.cat.categories)
        try:
            checked[columns[name]] = pd.Series([value], dtype=met.dtype).values
        except (TypeError, ValueError) as error:
            raise PatchimpError(
                f"The constant {name!r} must be like {met.iloc[0]!r}, not {value!r:.80}."
            ) from error
    return checked


def _as_column(numbers: np.ndarray, dtype: Any) -> Any:
    """Numbers in a column's own type, if that can hold them."""
    if isinstance(dtype, pd.CategoricalDtype):
        codes = dtype.categories.get_indexer(pd.Index(numbers))
        return pd.Categorical.from_codes(codes, dtype=dtype)
    with np.errstate(invalid="ignore"):
        cast = numbers.astype(getattr(dtype, "numpy_dtype", dtype))
    return cast if cast.dtype.kind == "f" or np.array_equal(cast, numbers) else numbers
