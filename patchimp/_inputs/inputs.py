"""How a model's arguments are cut from a store and scaled, for training and scoring alike."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, get_args

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import default_targets, table_columns
from patchimp._core.errors import PatchimpError, listing, unknown, whole_number
from patchimp._core.rows import Rows, row_positions
from patchimp._folders.location import Location, explained_writes
from patchimp._folders.version import check_format
from patchimp._inputs.axes import features_second, stored_dims
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.catalogue import Catalogue, check_no_target
from patchimp._inputs.parts import Part
from patchimp._inputs.pool import Layout
from patchimp._inputs.statistics import (
    GivenStatistic,
    Statistic,
    check_std,
    checked_statistic,
    with_statistics,
)
from patchimp._inputs.training import learn_scalings
from patchimp._store.data import Data, as_store

WindowOrName: TypeAlias = int | str  # a window of the patches, or another array or column

# A tuple of arguments, or a dict of them if the parts have names. Users index it and unpack it,
# which a union of the two would not let their type checkers accept.
Arguments: TypeAlias = Any

_FORMAT = 2  # of the saved file; format 1 lacks named parts and `feature_dims`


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
        gives a column per channel and a larger window its mean (``slope_mean9``): that of
        its known cells or, with a ``fill``, of all its cells once they are filled.
        A column there keeps its dtype unless it is scaled.
    mean, std
        The model gets ``(value - mean) / std``. Each is one number, one for each channel, or a
        mapping from channel to number. A ``std`` of 0 marks a channel that never varied in
        training, and all of its cells are then filled as missing ones are.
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

    parts: tuple[WindowOrName, ...] | None
    channels: tuple[str, ...] | None
    layout: Layout
    mean: Statistic
    std: Statistic
    fill: Statistic
    names: tuple[str, ...] | None
    feature_dims: dict[str, str]
    # The channels that `fit` found in each array, which no reordering of a store can then mix up.
    _fitted_channels: dict[str, list[str]]

    def __init__(
        self,
        parts: WindowOrName | Sequence[WindowOrName] | Mapping[str, WindowOrName] | None = None,
        *,
        channels: Sequence[str] | None = None,
        layout: Layout = "channels_first",
        mean: GivenStatistic = None,
        std: GivenStatistic = None,
        fill: GivenStatistic = None,
        feature_dims: Mapping[str, str] | None = None,
    ) -> None:
        """Check the arguments, which the class describes, and keep them in one form."""
        if layout not in get_args(Layout):
            raise unknown("layout", layout, get_args(Layout))
        part_names = None
        if isinstance(parts, Mapping):
            if layout == "table":
                raise PatchimpError("A table is one argument, so list its parts without names.")
            part_names = tuple(str(name) for name in parts)
            parts = list(parts.values())
        vars(self).update(  # as a frozen dataclass refuses assignment
            names=part_names,
            feature_dims=_checked_feature_dims(feature_dims),
            parts=None if parts is None else tuple(map(_checked_part, _as_list("parts", parts))),
            channels=None if channels is None else tuple(map(str, _as_list("channels", channels))),
            layout=layout,
            mean=checked_statistic("mean", mean),
            std=checked_statistic("std", std),
            fill=checked_statistic("fill", fill),
            _fitted_channels={},
        )
        check_std(self.std, has_fill=mean is not None or fill is not None)

    def fit(self, store: Data, rows: Rows | None = None) -> Inputs:
        """Return a new `Inputs` that is scaled by the training rows; this one is not changed.

        Its ``mean``, ``std`` and ``fill`` are those of the rows' centre cells, or of every step of
        a series, and ``std`` has n in its denominator. If a channel's centre cells are all alike,
        or all 0 and 1, the cells around them set its ``std``. Channels that hold only 0 and 1 are
        left unscaled, and so is a raster of class codes. The new inputs also remember their
        channels' names.

        A model can learn nothing from a channel that never varies in training, so it always gets
        that channel as it was then, whatever other rows hold. Such a channel has a ``std`` of 0.
        """
        dataset = self.arranged(as_store(store))
        targets = default_targets(dataset)
        parts = self._find_parts(dataset, targets)
        scalings = learn_scalings(dataset, parts, row_positions(dataset, rows))

        fitted_channels = {}  # the channels' names, by array
        feature_dims = {}
        for part in parts:
            if part.is_column or part.axis is None:
                continue
            fitted_channels[part.source] = part.channels
            if part.axis != 1:
                feature_dims[part.source] = str(dataset.variables[part.source].dims[1])

        fitted = Inputs(
            self._with_names(self._parts_or_default(dataset, targets)),
            channels=fitted_channels.get("patches", self.channels),
            layout=self.layout,
            mean={channel: scaling.mean for channel, scaling in scalings.items()},
            std={channel: scaling.std for channel, scaling in scalings.items()},
            fill={channel: scaling.fill for channel, scaling in scalings.items()},
            feature_dims=feature_dims,
        )
        fitted._fitted_channels.update(fitted_channels)
        return fitted

    def arrays(self, store: Data, rows: Rows | None = None) -> Arguments:
        """Return the model's arguments for these rows, to train it on.

        They come as a tuple with one array for each part, or with one DataFrame for a table. Named
        parts come as a dict. Integer ``rows`` keep their order and their repeats, so that
        ``store[target][rows]`` lines up with them.
        """
        dataset = self.arranged(as_store(store))
        bound = self.bind(dataset, default_targets(dataset))
        return bound.as_given(bound.read(dataset, row_positions(dataset, rows)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the inputs to a JSON file, to keep beside the model."""
        text = json.dumps(self._as_json(), indent=2, ensure_ascii=False)
        file = Location(path)
        with explained_writes(file, "Nothing was written."):
            file.write(text.encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Inputs:
        """Read inputs that `save` wrote."""
        try:
            settings = {**json.loads(Location(path).read())}  # a TypeError unless it is a mapping
            check_format(settings.pop("patchimp_format"), str(path), _FORMAT)
            fitted_channels = settings.pop("fitted")
            inputs = cls(**settings)
            inputs._fitted_channels.update(fitted_channels)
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
        parts = self._with_names(self.parts) if self.parts else None
        channels = f"[{listing(self.channels, 4)}]" if self.channels else None
        settings = [str(parts), f"channels={channels}", f"layout={self.layout!r}"]
        for name in ("mean", "std", "fill"):
            if getattr(self, name) is not None:
                settings.append(f"{name}=...")
        if self.feature_dims:
            settings.append(f"feature_dims={self.feature_dims}")
        return f"Inputs({', '.join(settings)})"

    def arranged(self, store: xr.Dataset) -> xr.Dataset:
        """Return the store with each array's features second. Not part of the public interface."""
        array_names = []
        for part in self.parts or ():
            is_array = part in store.variables and store.variables[part].ndim > 1
            if is_array and part != "patches":
                array_names.append(str(part))
        for array_name in self.feature_dims:
            if array_name not in array_names:
                raise unknown("array in `feature_dims`:", array_name, array_names)

        for array_name in array_names:
            feature_dim = self.feature_dims.get(array_name)
            if feature_dim is None and array_name in self._fitted_channels:
                # `fit` notes any dimension but the second, so names must not suggest another.
                second_dim = stored_dims(store.variables[array_name])[1]
                store = features_second(store, array_name, second_dim)
            else:
                store = features_second(store, array_name, feature_dim)
        return store

    def bind(self, store: xr.Dataset, targets: Collection[str]) -> BoundInputs:
        """Find these inputs in an arranged store. Not part of the public interface."""
        parts = with_statistics(self._find_parts(store, targets), self.mean, self.std, self.fill)
        if self.layout == "table":  # a window of class codes has no mean
            parts = [part.centre() if part.holds_codes else part for part in parts]
        return BoundInputs(parts, self.layout, names=self.names)

    def _with_names(
        self, parts: Sequence[WindowOrName]
    ) -> list[WindowOrName] | dict[str, WindowOrName]:
        """Return the parts as `Inputs` takes them: a dict if they have names, and else a list."""
        return dict(zip(self.names, parts, strict=True)) if self.names else list(parts)

    def _parts_or_default(
        self, store: xr.Dataset, targets: Collection[str]
    ) -> Sequence[WindowOrName]:
        """Return the user's parts, or else the whole stored window or a table's predictors."""
        if self.parts:
            return self.parts
        if "patches" in store:
            height, width = store.variables["patches"].shape[-2:]
            return [height if height == width else "patches"]
        if self.channels:
            return self.channels
        not_predictors = {*targets, store.attrs.get("x_column"), store.attrs.get("y_column")}
        predictors = [name for name in table_columns(store) if name not in not_predictors]
        if not predictors:
            raise PatchimpError("The data hold nothing but the target. Add the model's predictors.")
        return predictors

    def _find_parts(self, store: xr.Dataset, targets: Collection[str]) -> list[Part]:
        """Return the unscaled parts in a store, each with those of ``channels`` that it holds.

        A request is a window's width or a variable's name. The channels that `fit` saw in an
        array come before those that the user asked for.
        """
        catalogue = Catalogue(store)
        requests = self._parts_or_default(store, targets)
        whole_parts = [catalogue.part(request) for request in requests]
        check_no_target(whole_parts, targets)

        parts = []
        known_names: set[str] = set()
        for request, whole_part in zip(requests, whole_parts, strict=True):
            channel_and_feature_names = {*whole_part.channels, *whole_part.feature_of.values()}
            known_names |= channel_and_feature_names
            asked_for = [name for name in self.channels or () if name in channel_and_feature_names]
            chosen_names = self._fitted_channels.get(whole_part.source) or asked_for
            parts.append(catalogue.part(request, chosen_names) if chosen_names else whole_part)

        for name in self.channels or ():
            if name not in known_names:
                all_channels = [
                    channel for whole_part in whole_parts for channel in whole_part.channels
                ]
                raise unknown("channel", name, dict.fromkeys(all_channels))
        return parts

    def _as_json(self) -> dict[str, object]:
        """Return what `save` writes: the arguments of `Inputs`, and the fitted channels."""
        return {
            "patchimp_format": _FORMAT,
            "parts": self._with_names(self.parts) if self.parts else None,
            "channels": self.channels,
            "layout": self.layout,
            "mean": _statistic_as_json(self.mean),
            "std": _statistic_as_json(self.std),
            "fill": _statistic_as_json(self.fill),
            "feature_dims": self.feature_dims,
            "fitted": self._fitted_channels,
        }


def _statistic_as_json(statistic: Statistic) -> object:
    if isinstance(statistic, pd.Series):
        return statistic.to_dict()
    return statistic.tolist() if isinstance(statistic, np.ndarray) else statistic


def _as_list(argument_name: str, one_or_more: object) -> list[object]:
    """Return an argument that is one entry or several as a list, and refuse an empty one."""
    if isinstance(one_or_more, xr.DataArray):
        one_or_more = one_or_more.values.tolist()
    if isinstance(one_or_more, Iterable) and pd.api.types.is_list_like(one_or_more):
        entries = list(one_or_more)
    else:
        entries = [one_or_more]
    if not entries:
        raise PatchimpError(f"`{argument_name}` is empty. List one or more, or leave it out.")
    return entries


def _checked_part(part: object) -> WindowOrName:
    """Return one of the user's parts: a variable's name, or a window's width in cells."""
    return str(part) if isinstance(part, str) else whole_number("A window", part)


def _checked_feature_dims(feature_dims: object) -> dict[str, str]:
    if feature_dims is None:
        return {}
    if not isinstance(feature_dims, Mapping):
        raise PatchimpError(
            "`feature_dims` must map arrays to dimensions, such as {'weather': 'measure'}, "
            f"not {feature_dims!r:.80}."
        )
    return {str(array_name): str(dim) for array_name, dim in feature_dims.items()}
