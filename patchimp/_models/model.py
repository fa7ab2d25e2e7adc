"""A fitted predictor, with what is needed to feed it and to read its output."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import groupby
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._core.errors import PatchimpError, unknown
from patchimp._core.rows import Rows
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.catalogue import Catalogue, check_no_target
from patchimp._inputs.inputs import Inputs, WindowOrName
from patchimp._metrics.scale import Clip, Scale, Transform
from patchimp._models.adapters.base import Adapter, Label, Predictor
from patchimp._models.picking import Output, checked_output

_LINE_WIDTH = 100  # a longer repr takes a line for each setting
_MOST_ENTRIES_SHOWN = 8


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted model, ready to be measured. The predictor is never changed.

    Parameters
    ----------
    predictor
        A function of NumPy arrays, a PyTorch module, a Keras model, an ONNX file or session, or
        anything with ``predict_proba`` or ``predict``.
    inputs
        What it takes from the store. By default, unscaled values in its framework's usual
        layout; a table model gets the columns that it names. A function gets the patches with
        channels first, or a DataFrame if the data is a table, or an array if it is a 2-D array.
    output
        What to score, of all that it returns: the position of a column or a head, a head's name,
        a list of those, ``"centre"`` of a predicted map, or a function of the raw output.
    transform
        The space it predicts in: ``"log1p"``, ``"log"``, ``"sqrt"``, a ``(forward, inverse)``
        pair of functions, or for a classifier ``"logits"``, or ``"scores"`` for suitability on
        any scale, which keeps only the metrics of rank.
    clip
        ``(low, high)`` bounds on its predictions, in the target's units.
    classes
        The labels of its probability columns; by default its own, else the sorted labels. A
        single column is the last class.
    train
        The rows of the data that it was fitted on. They are not scored unless ``rows`` names them.
    rows
        The rows to score it on; by default all but ``train``.
    expected
        Its outputs for the scored rows, saved at training time, whole or as ``output`` picks them.
        They are in the data's order, or in that of integer ``rows``. Unless they come back to
        within 1e-4, relative, the run stops.
    family
        A name that it shares with its other seeds or folds. Reports keep families apart.
    ensemble_weight
        Its weight among the models whose predictions are averaged: by ``combine="pooled"``, and
        in a map. Only the ratios matter.
    device
        Where a PyTorch module runs, such as ``"cuda"``.
    predict_kwargs
        Passed to each call that predicts.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> from sklearn.linear_model import LinearRegression
    >>> table = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["clay", "noise"])
    >>> carbon, train = np.exp(table["clay"]), table.index < 150
    >>> fitted = LinearRegression().fit(table[train], np.log(carbon[train]))
    >>> model = pi.Model(fitted, transform="log", train=train)
    >>> pi.importance(model, table, target=carbon).sizes["point"]
    50
    """

    predictor: Predictor
    inputs: Inputs | None = None
    _: KW_ONLY
    output: Output | None = None
    transform: Transform = None
    clip: Clip | None = None
    classes: Sequence[Label] | None = None
    train: Rows | None = None
    rows: Rows | None = None
    expected: ArrayLike | None = None
    family: str | None = None
    ensemble_weight: float = 1
    device: str | None = None
    predict_kwargs: Mapping[str, object] | None = None

    def __post_init__(self) -> None:
        """Refuse settings that are wrong whatever the data."""
        Scale(self.transform, self.clip)  # which checks them
        if self.output is not None:
            object.__setattr__(self, "output", checked_output(self.output))
        if not isinstance(self.inputs, Inputs | None):
            raise PatchimpError(
                f"`inputs` must be an Inputs, such as Inputs([3, 9]), not {self.inputs!r:.80}."
            )
        if not isinstance(self.ensemble_weight, Real) or not 0 < self.ensemble_weight < np.inf:
            raise PatchimpError(
                f"`ensemble_weight` must be a number above 0, not {self.ensemble_weight!r:.80}. "
                "Leave out a model that has no weight."
            )
        if not isinstance(self.predict_kwargs, Mapping | None):
            raise PatchimpError(f"`predict_kwargs` must be a dict, not {self.predict_kwargs!r}.")
        if self.classes is not None:
            is_a_list = np.ndim(self.classes) == 1 and len(self.classes) > 0
            if not is_a_list or not pd.Index(list(self.classes)).is_unique:
                raise PatchimpError(f"`classes` must list each label once, not {self.classes!r}.")

    def __repr__(self) -> str:
        arguments = [_short_name(self.predictor)]
        for field in fields(self):
            setting = getattr(self, field.name)
            if field.name != "predictor" and setting is not field.default:
                arguments.append(f"{field.name}={_brief_repr(setting)}")
        one_line = f"Model({', '.join(arguments)})"
        if len(one_line) <= _LINE_WIDTH:
            return one_line
        return "Model(\n    " + ",\n    ".join(arguments) + ",\n)"


def _short_name(predictor: Predictor) -> str:
    """Return a file's quoted path, a function's name, or else the name of the class."""
    if isinstance(predictor, str | os.PathLike):
        return repr(os.fspath(predictor))
    return getattr(predictor, "__name__", type(predictor).__name__)


def _brief_repr(setting: object) -> str:
    """Return a setting on one line, with arrays shown by their size and functions by their name."""
    if isinstance(setting, Mapping):
        entries = [f"{key!r}: {_brief_repr(entry)}" for key, entry in setting.items()]
        return "{" + ", ".join(entries) + "}"
    if callable(setting):
        return _short_name(setting)
    if isinstance(setting, list | tuple) and len(setting) <= _MOST_ENTRIES_SHOWN:
        return f"[{', '.join(map(_brief_repr, setting))}]"
    if isinstance(setting, range) or not pd.api.types.is_list_like(setting):
        return repr(setting)
    size = operator.length_hint(setting)
    if getattr(setting, "dtype", None) == np.dtype(bool):
        return f"<{np.count_nonzero(np.asarray(setting)):,} of {size:,} rows>"
    return f"<{size:,} values>"


def bind_inputs(
    model: Model, adapter: Adapter, store: xr.Dataset, targets: Collection[str], bare_array: bool
) -> BoundInputs:
    """Find a model's inputs in a store, and tell its adapter their names if they have any.

    ``bare_array`` says that the user's data were a 2-D array, whose columns have no names.
    """
    if model.inputs is None:
        inputs = _default_inputs(adapter, store, targets, bare_array)
    else:
        inputs = model.inputs.bind(store, targets)

    if inputs.layout == "table":
        gets_bare_array = bare_array and model.inputs is None
        as_matrix = gets_bare_array or not adapter.takes_frames
        return BoundInputs(inputs.parts, "table", as_matrix=as_matrix)

    takes_one_table = adapter.layout == "table" and adapter.takes_frames
    if takes_one_table and (inputs.names or len(inputs.parts) > 1):
        raise PatchimpError(
            f"A {type(model.predictor).__name__} takes one table, but its inputs are "
            f"{len(inputs.parts)} arrays. Make them with Inputs(..., layout='table')."
        )
    if inputs.names:
        adapter.name_inputs(inputs.names)
    return inputs


def _default_inputs(
    adapter: Adapter, store: xr.Dataset, targets: Collection[str], is_bare_array: bool
) -> BoundInputs:
    """Return what a model without `Inputs` gets: patches, the columns it names, or all columns.

    ``is_bare_array`` says that the user's data were a 2-D array, whose columns have no names.
    Window 1 is the patches' centre cells.
    """
    has_patches = "patches" in store
    if has_patches and adapter.layout != "table":
        return Inputs(layout=adapter.layout).bind(store, targets)
    if not is_bare_array:
        named_inputs = _table_of_named_columns(adapter, store, targets)
        if named_inputs is not None:
            return named_inputs
    return Inputs([1] if has_patches else None, layout="table").bind(store, targets)


class _ColumnOrigin(NamedTuple):
    """Where in the store a column of a model's table comes from."""

    part: WindowOrName
    channel: str


def _table_of_named_columns(
    adapter: Adapter, store: xr.Dataset, targets: Collection[str]
) -> BoundInputs | None:
    """Return inputs that make a table of the columns that the model names; None if it has none.

    A name is a channel's centre cell, a column of the store, or a mean such as ``slope_mean5``.
    """
    catalogue = Catalogue(store)
    channels = list(catalogue.feature_of_patch_channel)
    store_columns = [
        name
        for name, variable_name in catalogue.key_of_name.items()
        if store.variables[variable_name].ndim == 1
    ]
    window_mean_names = []
    if channels:
        stored_window = min(store.variables["patches"].shape[-2:])
        for window in range(2, stored_window + 1):
            window_mean_names += [f"{channel}_mean{window}" for channel in channels]

    model_columns = adapter.columns([*channels, *store_columns, *window_mean_names])
    if not model_columns:
        return None
    origins = [_column_origin(name, channels, store_columns) for name in model_columns]
    parts = []
    for part, adjacent_origins in groupby(origins, key=lambda origin: origin.part):
        parts.append(catalogue.part(part, [origin.channel for origin in adjacent_origins]))
    check_no_target(parts, targets)
    return BoundInputs(parts, "table")


def _column_origin(name: str, channels: Sequence[str], columns: Sequence[str]) -> _ColumnOrigin:
    """Find a model's column among the channels of the patches and the columns of the store.

    Its ``part`` is the width of a window, which is 1 for a centre cell, or a column's name.
    """
    if name in channels:
        return _ColumnOrigin(part=1, channel=name)
    if name in columns:
        return _ColumnOrigin(part=name, channel=name)
    window_mean = re.fullmatch(r"(?P<channel>.+)_mean(?P<window>\d+)", name)
    if window_mean and window_mean["channel"] in channels:
        return _ColumnOrigin(part=int(window_mean["window"]), channel=window_mean["channel"])
    raise PatchimpError(
        f"The model needs {name!r}, which the data lack. "
        f"{unknown('column', name, [*channels, *columns])}"
    )
