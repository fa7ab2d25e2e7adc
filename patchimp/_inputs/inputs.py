"""How a model's arguments are cut from a store and scaled, for training and scoring alike."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import default_targets, table_columns
from patchimp._core.errors import PatchimpError, listing, unknown, whole_number
from patchimp._core.rows import Rows, row_positions
from patchimp._folders.location import Location, explained_writes
from patchimp._folders.version import FORMAT, check_format
from patchimp._inputs.axes import features_second, stored_dims
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.parts import Catalogue, Part, channel_moments, read_parts
from patchimp._inputs.pool import Layout
from patchimp._inputs.statistics import STATISTICS, checked_statistic, with_statistics
from patchimp._store.data import as_store

_FORMAT_WITH_NAMES = 2  # of a file with named parts or `feature_dims`


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Inputs:
    """What a model takes from a store, and how it is scaled.

    Use the same object to train the model and to measure it, so that both see the same values.

    Parameters
    ----------
    parts
        The model's arguments in order: a number is a window of ``patches``, a string another
        array or column. By default the whole stored window or, for a table, every column but
        the target and the coordinates. A mapping, such as ``{"image": 9, "depth": "depth"}``, is
        for a model that takes a dict or keywords.
    channels
        The channels to take, in order. A categorical's name stands for all of its channels. An
        array that holds none of them is taken whole.
    layout
        ``"channels_first"``, ``"channels_last"`` or ``"table"``. The first two give float32
        arrays, with a column shaped (point, 1). The table is one DataFrame, in which window 1
        gives a column per channel and a larger window the mean of its known cells
        (``slope_mean9``). A column there keeps its dtype unless it is scaled.
    mean, std
        The model gets ``(value - mean) / std``. Each is one number, one for each channel, or a
        mapping from channel to number.
    fill
        Each channel's unscaled training mean, which replaces missing cells. By default ``mean``.
        With neither, missing cells stay NaN.
    feature_dims
        The dimension that holds an array's features, such as ``{"weather": "measure"}``. By default
        it is the second, unless names such as (point, year, variable) tell otherwise. An array
        whose features are not second reaches the model as it is stored, whatever the layout.

    Examples
    --------
    >>> import numpy as np, patchimp as pi
    >>> store = pi.from_arrays(np.random.default_rng(0).normal(size=(50, 2, 9, 9)))
    >>> inputs = pi.Inputs([3, 9]).fit(store, range(40))
    >>> [array.shape for array in inputs.arrays(store, range(40, 50))]
    [(10, 2, 3, 3), (10, 2, 9, 9)]
    """

    parts: tuple[int | str, ...] | None
    channels: tuple[str, ...] | None
    layout: Layout
    mean: Any
    std: Any
    fill: Any
    names: tuple[str, ...] | None
    feature_dims: dict[str, str]
    # From `fit`: the channels of each array, which no reordering of a store can then mix up.
    _fitted: dict[str, list[str]] = field(default_factory=dict)

    def __init__(
        self,
        parts: int | str | Sequence[int | str] | Mapping[str, int | str] | None = None,
        *,
        channels: Sequence[str] | None = None,
        layout: Layout = "channels_first",
        mean: Any = None,
        std: Any = None,
        fill: Any = None,
        feature_dims: Mapping[str, str] | None = None,
    ) -> None:
        if layout not in get_args(Layout):
            raise unknown("layout", layout, get_args(Layout))
        names = None
        if isinstance(parts, Mapping):
            if layout == "table":
                raise PatchimpError("A table is one argument, so list its parts without names.")
            names, parts = tuple(map(str, parts)), list(parts.values())
        if not isinstance(feature_dims, Mapping | None):
            raise PatchimpError(
                "`feature_dims` must map arrays to dimensions, such as {'weather': 'measure'}, "
                f"not {feature_dims!r:.80}."
            )
        self.__dict__.update(
            names=names,
            feature_dims={str(array): str(own) for array, own in (feature_dims or {}).items()},
            parts=_listed("parts", parts, _checked_part),
            channels=_listed("channels", channels, str),
            layout=layout,
            mean=checked_statistic("mean", mean),
            std=checked_statistic("std", std),
            fill=checked_statistic("fill", fill),
            _fitted={},
        )

    def fit(self, store: Any, rows: Rows | None = None) -> Inputs:
        """Make new inputs whose ``mean``, ``std`` and ``fill`` come from the training rows.

        The statistics are those of the rows' centre cells, or of every step of a series, and
        ``std`` has n in its denominator. Channels that hold only 0 and 1 are left unscaled, and so
        is a raster of class codes. The new inputs also remember their channels' names.
        """
        store = self.arranged(as_store(store))
        names = self.parts or default_parts(store, self.channels, default_targets(store))
        parts = self._find_parts(store, default_targets(store))
        centres = list({part.source: part.centre() for part in parts if part.is_numeric}.values())
        cells = read_parts(store, centres, row_positions(store, rows))

        mean, std, fill = {}, {}, {}
        for part, values in zip(centres, cells, strict=True):
            for channel, average, spread, is_binary in channel_moments(part, values).itertuples():
                key = f"{part.source}/{channel}" if channel in fill else channel
                mean[key] = 0.0 if is_binary else average
                std[key] = 1.0 if is_binary or not spread else spread
                fill[key] = average
        arrays = {part.source: part.channels for part in parts if not part.is_column and part.axis}
        channels = arrays.get("patches", self.channels)
        moved = [part.source for part in parts if part.axis not in (1, None)]
        fitted = Inputs(
            self._named(names),
            channels=channels,
            layout=self.layout,
            mean=mean,
            std=std,
            fill=fill,
            feature_dims={array: str(store.variables[array].dims[1]) for array in moved},
        )
        fitted._fitted.update(arrays)
        return fitted

    def arrays(self, store: Any, rows: Rows | None = None) -> Any:
        """The model's arguments for these rows, to train it on.

        They come as a tuple with one array for each part, or with one DataFrame for a table. Named
        parts come as a dict. Integer ``rows`` keep their order and their repeats, so that
        ``store[target][rows]`` lines up with them.
        """
        store = self.arranged(as_store(store))
        bound = self.bind(store, default_targets(store))
        return bound.as_given(bound.read(store, row_positions(store, rows)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the inputs to a JSON file, to keep beside the model."""
        file = Location(path)
        with explained_writes(file, "Nothing was written."):
            file.write(json.dumps(self._as_json(), indent=2, ensure_ascii=False).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Inputs:
        """Read inputs that `save` wrote."""
        try:
            saved = {**json.loads(Location(path).read())}
            check_format(saved.pop("patchimp_format"), str(path), _FORMAT_WITH_NAMES)
            fitted = saved.pop("fitted")
            inputs = cls(**saved)
            inputs._fitted.update(fitted)
        except (OSError, json.JSONDecodeError, UnicodeError, LookupError, TypeError) as error:
            raise PatchimpError(
                f"Cannot read inputs from {path} ({error!r}). Name a file that Inputs.save wrote."
            ) from error
        return inputs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Inputs) and self._as_json() == other._as_json()

    def __hash__(self) -> int:
        return hash((self.parts, self.channels, self.layout))

    def __repr__(self) -> str:
        channels = f"[{listing(self.channels, 4)}]" if self.channels else None
        given = "".join(f", {name}=..." for name in STATISTICS if getattr(self, name) is not None)
        given += f", feature_dims={self.feature_dims}" if self.feature_dims else ""
        parts = self.parts and self._named(self.parts)
        return f"Inputs({parts}, channels={channels}, layout={self.layout!r}{given})"

    def arranged(self, store: xr.Dataset) -> xr.Dataset:
        """The store with each array's features second. Not part of the public interface."""
        variables = store.variables
        arrays = [str(p) for p in self.parts or () if p in variables and variables[p].ndim > 1]
        arrays = [array for array in arrays if array != "patches"]
        for array in self.feature_dims.keys() - arrays:
            raise unknown("array in `feature_dims`:", array, arrays)
        for array in arrays:
            second = stored_dims(variables[array])[1] if array in self._fitted else None
            store = features_second(store, array, self.feature_dims.get(array, second))
        return store

    def bind(self, store: xr.Dataset, targets: Collection[str]) -> BoundInputs:
        """These inputs as found in an arranged store. Not part of the public interface."""
        parts = with_statistics(self._find_parts(store, targets), self.mean, self.std, self.fill)
        if self.layout == "table":  # codes have no mean
            parts = [part.centre() if part.holds_codes else part for part in parts]
        return BoundInputs(parts, self.layout, names=self.names)

    def _named(self, parts: Sequence[int | str]) -> Any:
        return dict(zip(self.names, parts, strict=True)) if self.names else list(parts)

    def _find_parts(self, store: xr.Dataset, targets: Collection[str]) -> list[Part]:
        catalogue = Catalogue(store)
        names = self.parts or default_parts(store, self.channels, targets)
        whole = [catalogue.part(name) for name in names]
        check_no_target(whole, targets)
        held = [{*part.feature_of, *part.feature_of.values()} for part in whole]
        parts = []
        for name, part, own in zip(names, whole, held, strict=True):
            chosen = self._fitted.get(part.source) or [c for c in self.channels or () if c in own]
            parts.append(catalogue.part(name, chosen) if chosen else part)
        for channel in self.channels or ():
            if not any(channel in own for own in held):
                raise unknown("channel", channel, {c: 0 for part in whole for c in part.channels})
        return parts

    def _as_json(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            is_labelled = isinstance(value, pd.Series)
            return value.to_dict() if is_labelled else np.asarray(value).tolist()

        names = ("parts", "channels", "layout", *STATISTICS)
        given = {name: getattr(self, name) for name in names}
        given |= {name: plain(given[name]) for name in STATISTICS}
        is_plain = not self.names and not self.feature_dims  # and so opens in earlier releases
        if not is_plain:
            given |= {"parts": self._named(self.parts or ()), "feature_dims": self.feature_dims}
        return {
            "patchimp_format": FORMAT if is_plain else _FORMAT_WITH_NAMES,
            **given,
            "fitted": self._fitted,
        }


def default_parts(
    store: xr.Dataset, channels: Sequence[str] | None, targets: Collection[str]
) -> Sequence[int | str]:
    if "patches" in store:
        rows, cols = store.variables["patches"].shape[-2:]
        return [rows if rows == cols else "patches"]
    skipped = {*targets, store.attrs.get("x_column"), store.attrs.get("y_column")}
    columns = channels or [name for name in table_columns(store) if name not in skipped]
    if not columns:
        raise PatchimpError("The data hold nothing but the target. Add the model's predictors.")
    return columns


def check_no_target(parts: Sequence[Part], targets: Collection[str]) -> None:
    for part in parts:
        if part.is_column and part.name in targets:
            raise PatchimpError(
                f"The target {part.name!r} is among the model's inputs. Leave it out of them, or "
                "name another target."
            )


def _listed(name: str, value: Any, checked: Any) -> tuple[Any, ...] | None:
    if value is None:
        return None
    items = np.asarray(value).tolist() if isinstance(value, xr.DataArray) else value
    listed = tuple(map(checked, items if pd.api.types.is_list_like(items) else [items]))
    if not listed:
        raise PatchimpError(f"`{name}` is empty. List one or more, or leave it out.")
    return listed


def _checked_part(part: Any) -> int | str:
    return str(part) if isinstance(part, str) else whole_number("A window", part)
