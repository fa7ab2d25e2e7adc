"""A made-up row of the store, in which each feature is at its training mean.

Text and categories have no mean, and take their commonest training value.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._core.rows import select_rows
from patchimp._inputs.bound import BoundInputs
from patchimp._inputs.parts import Part, StoredValues, channel_moments, read_parts
from patchimp._inputs.pool import StoreArrays
from patchimp._methods.study import Study


def training_means(study: Study, model: int) -> StoreArrays:
    """Make one row of each of the study's arrays, with a model's features at their means.

    What no feature covers is left as it is in a real row.
    """
    bound = study.models[model]
    measured_channels = {channel for channels in study.features.values() for channel in channels}
    mean_row = {name: array[:1].copy() for name, array in bound.sample.values.items()}
    for part in bound.inputs.parts:
        is_measured = np.array([channel in measured_channels for channel in part.channels])
        if not is_measured.any():
            continue
        if not part.is_numeric:
            mean_row[part.source][:] = _commonest_value(study, model, part)
            continue
        means = _channel_means(study, model, part, is_measured)
        if part.positions is None:
            mean_row[part.source] = means
        else:
            patch = mean_row[part.source].astype(
                np.promote_types(mean_row[part.source].dtype, np.float32)
            )
            cell_axes = [1] * len(part.shape)
            patch[0, part.positions[is_measured]] = means[is_measured].reshape(-1, *cell_axes)
            mean_row[part.source] = patch
    return mean_row


def _channel_means(study: Study, model: int, part: Part, is_needed: np.ndarray) -> np.ndarray:
    """Return the (channel,) training means of a model's input, of which only some are needed.

    A mean is the input's own fill value if it has one. Otherwise it is measured on the training
    rows where ``is_needed``, and is NaN elsewhere.
    """
    means = np.full(len(part.channels), np.nan) if part.fill is None else part.fill.copy()
    is_lacking = is_needed & np.isnan(means)
    if not is_lacking.any():
        return means
    if study.declared[model].train is None:
        raise PatchimpError(
            f"Holding a feature needs the training means of model {study.models[model].name!r}. "
            "Give it Inputs(...).fit(store, train), Inputs(fill=...) or Model(train=...)."
        )
    lacking_part = part.only(is_lacking)
    centre_cells = _training_centres(study, model, lacking_part)
    means[is_lacking] = channel_moments(lacking_part.centre(), centre_cells)["mean"]
    return means


def _commonest_value(study: Study, model: int, part: Part) -> object:
    """Return the commonest value of a column of text or categories in a model's training rows."""
    if study.declared[model].train is None:
        raise PatchimpError(
            f"{part.name!r} holds text or categories, so it is held at its commonest "
            f"training value. Name the training rows of model {study.models[model].name!r} with "
            "Model(train=...), or leave it out with `features`."
        )
    values = _training_centres(study, model, part).ravel()
    has_any_value = not pd.isna(values).all()
    codes = pd.factorize(values, use_na_sentinel=has_any_value)[0]
    commonest_code = np.bincount(codes[codes >= 0]).argmax()
    return values[(codes == commonest_code).argmax()]


def _training_centres(study: Study, model: int, part: Part) -> StoredValues:
    """Read an input's centre cells in a model's training rows, as a NumPy or pandas array."""
    is_training = select_rows(study.store, study.declared[model].train, "train")
    return read_parts(study.store, [part.centre()], np.flatnonzero(is_training))[0]


def holding(
    arrays: StoreArrays, inputs: BoundInputs, channels: Collection[str], mean_row: StoreArrays
) -> StoreArrays:
    """Return some rows of the store with these channels as they are in the row of means.

    That row has the commonest value of text or categories.
    """
    with_means = dict(arrays)
    for part in inputs.parts:
        is_held = np.array([channel in channels for channel in part.channels])
        if not is_held.any():
            continue
        array, means = with_means[part.source], mean_row[part.source]
        if part.positions is None:
            with_means[part.source] = means.take(np.zeros(len(array), np.intp))
        else:
            changed = array.astype(means.dtype)
            changed[:, part.positions[is_held]] = means[:, part.positions[is_held]]
            with_means[part.source] = changed
    return with_means
