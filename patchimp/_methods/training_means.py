"""A made-up row of the store, in which each feature is at its training mean.

Text and categories have no mean, and take their commonest training value.
"""

from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError
from patchimp._core.rows import select_rows
from patchimp._inputs.parts import channel_moments, read_parts
from patchimp._methods.question import Study


def training_means(study: Study, model: int) -> dict[str, Any]:
    """One row of each of the study's arrays. What no feature covers is left as in a real row."""
    runner, train = study.runners[model], study.models[model].train
    swapped = {channel for own in study.features.values() for channel in own}
    row = {name: values[:1].copy() for name, values in runner.sample.values.items()}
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
            rows = np.flatnonzero(select_rows(study.store, train, "train"))
            [known] = read_parts(study.store, [part.centre()], rows)
            known = known.ravel()
            codes = pd.factorize(known, use_na_sentinel=not pd.isna(known).all())[0]
            commonest = np.bincount(codes[codes >= 0]).argmax()
            row[part.source][:] = known[(codes == commonest).argmax()]
            continue
        means = np.full(len(wanted), np.nan) if part.fill is None else part.fill.copy()
        if (lacking := wanted & np.isnan(means)).any():
            if train is None:
                raise PatchimpError(
                    f"Holding a feature needs the training means of model {runner.name!r}. Give "
                    "it Inputs(...).fit(store, train), Inputs(fill=...) or Model(train=...)."
                )
            centre = part.only(lacking).centre()
            rows = np.flatnonzero(select_rows(study.store, train, "train"))
            cells = read_parts(study.store, [centre], rows)
            means[lacking] = channel_moments(centre, *cells)["mean"]
        if part.positions is None:
            row[part.source] = means
        else:
            values = row[part.source].astype(np.promote_types(row[part.source].dtype, np.float32))
            values[0, part.positions[wanted]] = means[wanted].reshape(-1, *[1] * len(part.shape))
            row[part.source] = values
    return row
