"""Match each model of a call with the data: its adapter, its rows and its inputs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_pandas
from patchimp._core.errors import PatchimpError, listing
from patchimp._core.names import repeated
from patchimp._core.rows import Rows, row_positions
from patchimp._metrics import Scale
from patchimp._models import Model
from patchimp._models.adapters import adapt
from patchimp._models.adapters.base import Adapter
from patchimp._models.feed import Feed
from patchimp._models.model import find_feed
from patchimp._models.outputs import Outputs
from patchimp._models.runner import Runner
from patchimp._planning.scored_rows import chosen_rows
from patchimp._planning.targets import Targets, has_target, target_columns
from patchimp._store.data import as_store


@dataclass
class Member:
    name: str
    model: Model
    adapter: Adapter
    chosen: np.ndarray  # positions in the store
    rows: np.ndarray  # those of them that have a target
    listed: np.ndarray  # for `expected`: the positions that the user named, in their order
    feed: Feed

    @property
    def scale(self) -> Scale:
        return Scale(self.model.transform, self.model.clip)

    @property
    def classes(self) -> list[Any] | None:
        classes = self.adapter.classes() if self.model.classes is None else self.model.classes
        return None if classes is None else pd.Index(classes).tolist()

    def outputs(self, targets: Targets) -> Outputs:
        logits = self.scale.name == "logits"
        return Outputs(
            self.name, targets.kind, targets.names, targets.classes, self.classes, logits
        )

    def expected(self, runner: Runner, ring: np.ndarray) -> np.ndarray | None:
        """The outputs that it must give, in ring order. The first few are checked at once."""
        given = self.model.expected
        if given is None:
            return None
        heads = list(given.values()) if isinstance(given, Mapping) else given
        lengths = [np.shape(heads)[:1], np.shape(heads)[1:2] * isinstance(heads, list | tuple)]
        rows = next((own for own in (self.rows, self.chosen) if (len(own),) in lengths), None)
        if rows is None:
            raise PatchimpError(
                f"`expected` of model {self.name!r} is shaped {np.shape(heads)}, but "
                f"{len(self.rows):,} rows are scored. Give an output for each, in the data's order."
            )
        expected, sample = runner.outputs(given, len(rows)), runner.sample

        def checked(by_row: np.ndarray) -> np.ndarray:
            first = by_row[np.searchsorted(rows, self.rows[: len(sample.labels)])]
            runner.check_expected(sample.sources, sample.labels, first, float(by_row.std()))
            return by_row[np.searchsorted(rows, ring)]

        # Shuffled integers, as from a splitter, may be the order of the outputs too.
        as_listed = self.listed[np.isin(self.listed, rows)]
        if len(as_listed) == len(rows) and not np.array_equal(as_listed, rows):
            with suppress(PatchimpError):
                return checked(expected[np.argsort(as_listed)])
        return checked(expected)


def load(
    models: Any, data: Any, target: Any, rows: Rows | None
) -> tuple[xr.Dataset, dict[str, pd.Series], list[Member]]:
    """The store, its target columns and the models, from any of the forms that a call takes."""
    named, data = _named(models), as_pandas(data)
    adapters = [adapt(m.predictor, m.device, m.predict_kwargs or {}) for m in named.values()]
    store = as_store(data, _layout_of(data, list(named.values()), adapters))
    targets = target_columns(store, target)
    if not targets:
        raise PatchimpError("There is no target. Pass target=..., a column's name or the values.")
    known = has_target(targets, store.sizes["point"])
    is_bare_table = not isinstance(data, xr.Dataset | pd.DataFrame) and np.ndim(data) == 2

    members = []
    for (name, model), adapter in zip(named.items(), adapters, strict=True):
        chosen = np.flatnonzero(chosen_rows(store, name, model, rows))
        scored = chosen[known[chosen]]
        if len(scored) < 2:
            raise PatchimpError(
                f"Model {name!r} has {len(scored)} row(s) with a target to be scored on, and needs "
                "at least 2. Widen `rows`, or check the target."
            )
        feed = find_feed(model, adapter, store, targets, is_bare_table)
        named_rows = rows if model.rows is None else model.rows
        listed = scored if model.expected is None else row_positions(store, named_rows)
        members.append(Member(name, model, adapter, chosen, scored, listed, feed))
    return store, targets, members


def _named(models: Any) -> dict[str, Model]:
    if isinstance(models, list | tuple):
        models = {f"model_{number}": model for number, model in enumerate(models)}
    elif not isinstance(models, Mapping):
        models = {"model": models}
    named: list[tuple[str, Model]] = []
    for key, entry in models.items():
        if not isinstance(entry, Mapping | list | tuple):
            named.append((str(key), _as_model(entry)))
            continue
        if not entry:
            raise PatchimpError(f"The family {key!r} is empty. Give it a model, or leave it out.")
        for name, own in entry.items() if isinstance(entry, Mapping) else enumerate(entry):
            named.append((f"{key}_{name}", replace(_as_model(own), family=str(key))))
    if not named:
        raise PatchimpError("`models` is empty. Pass one model, a list, or a mapping by name.")
    if twice := repeated(name for name, _ in named):
        raise PatchimpError(f"Several models would be called {listing(twice)}. Rename one.")
    return dict(named)


def _as_model(model: Any) -> Model:
    return model if isinstance(model, Model) else Model(model)


def families(members: Sequence[Member]) -> list[str]:
    """The family of each model, if any has one. A model that has none is its own."""
    if all(member.model.family is None for member in members):
        return []
    return [str(member.model.family or member.name) for member in members]


def _layout_of(data: Any, models: Sequence[Model], adapters: Sequence[Adapter]) -> str:
    """A bare 4-D array is laid out as the models take it, unless its shape says otherwise."""
    shape: tuple[int, ...] = getattr(data, "shape", ())
    if len(shape) != 4 or shape[1] != shape[2] == shape[3]:
        return "channels_first"
    layouts = {(m.inputs or own).layout for m, own in zip(models, adapters, strict=True)}
    if layouts == {"channels_last"}:
        return "channels_last"
    if shape[1] == shape[2] != shape[3]:
        raise PatchimpError(
            f"The array is shaped {shape}, as if its channels were last. If so, give the model "
            "Inputs(layout='channels_last'); or say which it is with from_arrays(..., layout=...)."
        )
    return "channels_first"
