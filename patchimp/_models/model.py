"""A fitted predictor, with what is needed to feed it and to read its output."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import groupby
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, unknown
from patchimp._core.rows import Rows
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.catalogue import Catalogue, check_no_target
from patchimp._inputs.inputs import Inputs
from patchimp._metrics.scale import Scale, Transform
from patchimp._models.adapters.base import Adapter
from patchimp._models.picking import Output, checked_output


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

    predictor: Any
    inputs: Inputs | None = None
    _: KW_ONLY
    output: Output | None = None
    transform: Transform = None
    clip: tuple[float | None, float | None] | None = None
    classes: Sequence[Any] | None = None
    train: Rows | None = None
    rows: Rows | None = None
    expected: Any = None
    family: str | None = None
    ensemble_weight: float = 1
    device: str | None = None
    predict_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        Scale(self.transform, self.clip)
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
            listed = np.ndim(self.classes) == 1 and len(self.classes) > 0
            if not listed or not pd.Index(list(self.classes)).is_unique:
                raise PatchimpError(f"`classes` must list each label once, not {self.classes!r}.")

    def __repr__(self) -> str:
        shown = [_named(self.predictor)]
        for own in fields(self)[1:]:
            if (value := getattr(self, own.name)) is not own.default:
                shown.append(f"{own.name}={_briefly(value)}")
        line = f"Model({', '.join(shown)})"
        return line if len(line) <= 100 else "Model(\n    " + ",\n    ".join(shown) + ",\n)"


def _named(predictor: Any) -> str:
    if isinstance(predictor, str | os.PathLike):
        return repr(os.fspath(predictor))
    return getattr(predictor, "__name__", type(predictor).__name__)


def _briefly(value: Any) -> str:
    """A setting on one line: arrays by their size, and functions by their names."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_briefly(own)}" for key, own in value.items()) + "}"
    if callable(value):
        return _named(value)
    if isinstance(value, list | tuple) and len(value) <= 8:
        return f"[{', '.join(map(_briefly, value))}]"
    if not pd.api.types.is_list_like(value) or isinstance(value, range):
        return repr(value)
    is_mask = getattr(value, "dtype", None) == np.dtype(bool)
    return (
        f"<{int(value.sum()):,} of {len(value):,} rows>" if is_mask else f"<{len(value):,} values>"
    )


def bind_inputs(
    model: Model, adapter: Adapter, store: xr.Dataset, targets: Collection[str], bare_array: bool
) -> BoundInputs:
    """The model's inputs in this store. ``bare_array`` says that the data were a 2-D array."""
    has_patches = "patches" in store
    if model.inputs is not None:
        inputs = model.inputs.bind(store, targets)
    elif adapter.layout != "table" and has_patches:
        inputs = Inputs(layout=adapter.layout).bind(store, targets)
    elif not bare_array and (named := _named_columns(adapter, store, targets)):
        inputs = named
    else:
        inputs = Inputs([1] if has_patches else None, layout="table").bind(store, targets)

    if inputs.layout == "table":
        as_matrix = not adapter.takes_frames or (bare_array and model.inputs is None)
        return BoundInputs(inputs.parts, "table", as_matrix=as_matrix)
    if adapter.layout == "table" and adapter.takes_frames and (inputs.names or inputs.parts[1:]):
        raise PatchimpError(
            f"A {type(model.predictor).__name__} takes one table, but its inputs are "
            f"{len(inputs.parts)} arrays. Make them with Inputs(..., layout='table')."
        )
    if inputs.names:
        adapter.name_inputs(inputs.names)
    return inputs


def _named_columns(
    adapter: Adapter, store: xr.Dataset, targets: Collection[str]
) -> BoundInputs | None:
    """The table of the columns that the model names, if it names any."""
    catalogue = Catalogue(store)
    channels = catalogue.patch_channels
    columns = [name for name, key in catalogue.variables.items() if store.variables[key].ndim == 1]
    largest = min(store.variables["patches"].shape[-2:]) if channels else 0
    means = [f"{channel}_mean{size}" for size in range(2, largest + 1) for channel in channels]
    names = adapter.columns([*channels, *columns, *means])
    if not names:
        return None

    def origin(name: str) -> tuple[int | str, str]:
        if name in channels:
            return 1, name
        if name in columns:
            return name, name
        if (mean := re.fullmatch(r"(.+)_mean(\d+)", name)) and mean[1] in channels:
            return int(mean[2]), mean[1]
        raise PatchimpError(
            f"The model needs {name!r}, which the data lack. "
            f"{unknown('column', name, [*channels, *columns])}"
        )

    parts = [
        catalogue.part(part, [channel for _, channel in run])
        for part, run in groupby(map(origin, names), key=lambda found: found[0])
    ]
    check_no_target(parts, targets)
    return BoundInputs(parts, "table")
