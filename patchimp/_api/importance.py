"""Measure what fitted models rely on."""

from __future__ import annotations

import os
from typing import Literal

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from patchimp._api.options import checks_call_options
from patchimp._core.errors import PatchimpError, checks_options
from patchimp._core.rows import Rows, select_rows
from patchimp._core.scheduler import Scheduler
from patchimp._core.strata import Within
from patchimp._engine.driver import Destination, run_job
from patchimp._engine.points.job import PointJob
from patchimp._methods import Method, Permutation
from patchimp._methods.donors import draw_donors
from patchimp._methods.skill import MetricChoice
from patchimp._methods.study import Accelerate
from patchimp._models.observed import has_target, target_columns
from patchimp._planning.features import Groups, Patterns
from patchimp._planning.given_models import Models
from patchimp._planning.plan import CallOptions, make_job
from patchimp._points.points import Target
from patchimp._store.data import Data, as_store

_DEFAULT_METHOD = Permutation()


@checks_call_options
def importance(
    models: Models,
    data: Data,
    method: Method = _DEFAULT_METHOD,
    *,
    target: Target | None = None,
    rows: Rows | None = None,
    features: Patterns | None = None,
    groups: Groups | None = None,
    weights: str | ArrayLike | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    batch_size: int | None = None,
    accelerate: Accelerate = True,
    progress: bool | None = None,
    compute: bool = True,
) -> xr.Dataset:
    """Measure how much each feature matters to fitted models.

    By default each point takes one feature's whole patch from a donor point, and the skill that
    the model loses is that feature's importance. Other methods ask other questions.

    The work runs on dask's current scheduler: the active ``Client``, else local threads. A
    plain function is called on your own thread, unless you start a ``Client`` or name a scheduler.

    Parameters
    ----------
    models
        One `Model` or bare predictor (named ``model``), a list of them (``model_0`` and so on), or
        a mapping by name. A mapping to lists or to mappings, such as
        ``{"cnn": [...], "forest": [...]}``, names families of models. The models of a
        family, such as its folds, take their donors from all the points that any of them scores.
    data
        A store or its path, a DataFrame, a 2-D array (whose features are ``x0`` and so on), or a
        4-D array in the models' layout (``channel_0`` and so on).
    method
        The question to ask: `Permutation` (the default), `Context`, `Conditional`, `Refit`,
        `Selection`, `Shapley`, `Effects` or `Interactions`.
    target
        One or more columns, or their values; by default the store's own.
    rows
        The rows to score: a mask, a mapping such as ``{"fold": [1, 2]}``, or integers. A
        model's ``train`` is left out of them.
    features
        Names or patterns of the features to measure; by default all that the models receive.
    groups
        Features to swap together, such as ``{"vegetation": ["NDVI", "?VI"]}``.
    weights
        A column, or a value for each point. They enter the metrics, never the donors.
    out
        A zarr folder or URL to write to as the run goes. The same call resumes it.
    overwrite
        Start afresh, replacing whatever result or unfinished run is at ``out``.
    batch_size
        The most rows that a model gets in one call; by default chosen for it.
    accelerate
        True takes a shortcut where one is right and worth its set-up, ``"always"`` wherever one
        is right, and False calls the model exactly as given.
    progress
        Whether to show a bar; by default in terminals and notebooks.
    compute
        False returns a lazy result, after trying the models on a few rows. It excludes ``out``.

    Returns
    -------
    Dataset
        The result, for `summary`, `compare` and `plot`. By default it holds ``importance`` by
        metric, model, feature and draw, with every prediction behind it.

    Examples
    --------
    >>> import numpy as np, patchimp as pi
    >>> patches = np.random.default_rng(0).normal(size=(200, 2, 3, 3))
    >>> store = pi.from_arrays(patches, channels=["slope", "ndvi"], target=patches[:, 0, 1, 1])
    >>> result = pi.importance(lambda x: x[:, 0, 1, 1], store, pi.Permutation(draws=3))
    >>> pi.summary(result)["importance"].round().to_dict()
    {'slope': 1.0, 'ndvi': 0.0}
    """
    destination = Destination(out, overwrite, compute)
    options = CallOptions(
        target=target,
        rows=rows,
        features=features,
        groups=groups,
        weights=weights,
        batch_size=batch_size,
        accelerate=accelerate,
    )
    job = make_job(models, data, method, options, in_memory=destination.holds_result_whole)
    scheduler = Scheduler.current(progress)
    screening = job.question.screening()
    if screening is not None:
        in_memory = Destination(None, overwrite=False, compute=True)
        screened = run_job(PointJob(screening), scheduler, in_memory)
        job = PointJob(job.question.after_screening(screened))
    return run_job(job, scheduler, destination)


@checks_options
def permutation_importance(
    models: Models,
    data: Data,
    *,
    draws: int = 5,
    within: Within = None,
    fill: Literal["permute", "mean"] = "permute",
    metric: MetricChoice = None,
    seed: int = 42,
    donors: ArrayLike | None = None,
    target: Target | None = None,
    rows: Rows | None = None,
    features: Patterns | None = None,
    groups: Groups | None = None,
    weights: str | ArrayLike | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    batch_size: int | None = None,
    accelerate: Accelerate = True,
    progress: bool | None = None,
    compute: bool = True,
) -> xr.Dataset:
    """Run `importance` with the options of `Permutation` in the same call.

    Parameters
    ----------
    models
        One `Model` or bare predictor, a list of them, or a mapping by name.
    data
        A store or its path, a DataFrame, or a 2-D or 4-D array.
    draws, within, fill, metric, seed, donors
        How many donors each point meets, where they come from, and what ranks the features, as in
        `Permutation`.
    target, rows, features, groups, weights
        What to measure, as in `importance`.
    out, overwrite, batch_size, accelerate, progress, compute
        How to run, as in `importance`.

    Examples
    --------
    >>> import numpy as np, pandas as pd, patchimp as pi
    >>> table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])
    >>> table["yield"] = 3 * table["a"]
    >>> result = pi.permutation_importance(lambda t: 3 * t["a"], table, target="yield", draws=10)
    >>> list(pi.summary(result).index)
    ['a', 'b']
    """
    method = Permutation(
        draws=draws, within=within, fill=fill, metric=metric, seed=seed, donors=donors
    )
    return importance(
        models,
        data,
        method,
        target=target,
        rows=rows,
        features=features,
        groups=groups,
        weights=weights,
        out=out,
        overwrite=overwrite,
        batch_size=batch_size,
        accelerate=accelerate,
        progress=progress,
        compute=compute,
    )


def donors(
    data: Data, *, draws: int = 5, within: Within = None, seed: int = 42, rows: Rows | None = None
) -> xr.DataArray:
    """Return the donors that a run on these rows would draw, as (draw, point) ``point`` labels.

    Rows that lack the store's target are left out, as in a run. A row that is alone is its own
    donor.

    Parameters
    ----------
    data, rows
        As in `importance`.
    draws, within, seed
        As in `Permutation`.

    Examples
    --------
    >>> import pandas as pd, patchimp as pi
    >>> pi.donors(pd.DataFrame({"plot": list("aabb")}), draws=1, within="plot").values
    array([[1, 0, 3, 2]])
    """
    method = Permutation(draws=draws, within=within, seed=seed)
    store = as_store(data)
    is_known = has_target(target_columns(store, None), store.sizes["point"])
    scored = np.flatnonzero(select_rows(store, rows) & is_known)
    if not scored.size:
        raise PatchimpError("None of these rows has the store's target. Widen `rows`.")
    drawn = draw_donors(store, scored, method.draws, method.seed, method.within)
    labels = store.variables["point"].values
    coords = {"draw": np.arange(method.draws), "point": labels[scored]}
    donor_labels = labels[drawn.donors[:, np.argsort(drawn.rows)]]
    return xr.DataArray(donor_labels, coords, ("draw", "point"), name="donor")
