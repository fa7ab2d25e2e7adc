"""A made-up row of the store, in which each feature is at its training mean.

Text and categories have no mean, and take their commonest training value.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._core.rows import select_rows
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.parts import Part, channel_moments, read_parts
from patchimp._methods.question import Study


def training_means(study: Study, model: int) -> dict[str, Any]:
    """One row of each of the study's arrays. What no feature covers is left as in a real row."""
    runner, train = study.runners[model], study.models[model].train
    swapped = {channel for own in study.features.values() for channel in own}
    row = {name: values[:1].copy() for name, values in runner.sample.values.items()}

    def training_cells(part: Part) -> Any:
        rows = np.flatnonzero(select_rows(study.store, train, "train"))
        return read_parts(study.store, [part.centre()], rows)[0]

    for part in runner.inputs.parts:
        wanted = np.array([channel in swapped for channel in part.channels])
        if not wanted.any():
            continue
        if not part.is_numeric:
            if train is None:
                raise PatchimpError(
                    f"{part.name!r} holds text or categories, so it is held at its commonest "
                    f"training value. Name the training rows of model {runner.name!r} with "
                    "Model(train=...), or leave it out with `features`."
                )
            row[part.source][:] = _commonest(training_cells(part).ravel())
            continue
        means = np.full(len(wanted), np.nan) if part.fill is None else part.fill.copy()
        if (lacking := wanted & np.isnan(means)).any():
            if train is None:
                raise PatchimpError(
                    f"Holding a feature needs the training means of model {runner.name!r}. Give "
                    "it Inputs(...).fit(store, train), Inputs(fill=...) or Model(train=...)."
                )
            own = part.only(lacking)
            means[lacking] = channel_moments(own.centre(), training_cells(own))["mean"]
        if part.positions is None:
            row[part.source] = means
        else:
            values = row[part.source].astype(np.promote_types(row[part.source].dtype, np.float32))
            values[0, part.positions[wanted]] = means[wanted].reshape(-1, *[1] * len(part.shape))
            row[part.source] = values
    return row


def _commonest(values: Any) -> Any:
    codes = pd.factorize(values, use_na_sentinel=not pd.isna(values).all())[0]
    return values[(codes == np.bincount(codes[codes >= 0]).argmax()).argmax()]


def holding(
    values: Mapping[str, Any],
    inputs: BoundInputs,
    channels: Collection[str],
    row: Mapping[str, Any],
) -> dict[str, Any]:
    """Rows of the store in which these channels are as in the made-up row."""
    changed = dict(values)
    for part in inputs.parts:
        own, held = changed[part.source], row[part.source]
        if not (wanted := np.array([channel in channels for channel in part.channels])).any():
            continue
        if part.positions is None:
            changed[part.source] = held.take(np.zeros(len(own), np.intp))
        else:
            changed[part.source] = own = own.astype(held.dtype)
            own[:, part.positions[wanted]] = held[:, part.positions[wanted]]
    return changed
