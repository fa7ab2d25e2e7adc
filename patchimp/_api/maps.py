"""Map what drives the prediction in every cell."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from patchimp._core.resources import check_fits
from patchimp._core.rows import Rows
from patchimp._core.scheduler import Scheduler
from patchimp._engine.driver import Destination, run_job
from patchimp._engine.job import COPIES_AT_PEAK
from patchimp._maps.applicability import Applicability
from patchimp._maps.job import warn_of_blanks
from patchimp._maps.plan import plan_map
from patchimp._maps.preparing import prepare_map
from patchimp._methods import Shapley
from patchimp._planning.features import Groups, Patterns
from patchimp._planning.given_models import Models
from patchimp._points.points import Target
from patchimp._rasters.dates import Date
from patchimp._rasters.sources import Rasters
from patchimp._rasters.zones import ZoneSource
from patchimp._store.data import Data

_DEFAULT_METHOD = Shapley()


def map_attribution(
    models: Models,
    store: Data,
    rasters: Rasters,
    method: Shapley = _DEFAULT_METHOD,
    *,
    before: Rasters | Date | None = None,
    applicability: Applicability = True,
    rows: Rows | None = None,
    groups: Groups | None = None,
    features: Patterns | None = None,
    constants: Mapping[str, Any] | None = None,
    time: Date | None = None,
    bounds: Sequence[float] | None = None,
    step: int = 1,
    mask: ZoneSource | None = None,
    target: Target | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    batch_size: int | None = None,
    accelerate: bool = True,
    progress: bool | None = None,
    compute: bool = True,
) -> xr.Dataset:
    """Map the prediction in every cell of the rasters, and each feature's Shapley value there.

    The work runs on dask's current scheduler: the active ``Client``, else local threads.

    Parameters
    ----------
    models
        As in `importance`. Several are averaged, so their attributions must be on one scale.
    store
        The store that the models read, or its path. Its points are the background.
    rasters
        What `extract` took, and `add_patches` too; or the same layers elsewhere. They are matched
        by name, and the map lies on their grid.
    method
        A `Shapley`. The map takes enough draws to meet its ``error``, unless it gives ``draws``.
        A network's values are fitted to its gradients instead, wherever that meets the ``error``.
    before
        The earlier rasters, to map each cell's change since then. ``rasters`` then needs only the
        layers that differ. For a store with dates it may be a date, earlier than ``time``.
    applicability
        Whether to map where the models apply, by each cell's likeness to their training points.
        Layers count as much as the models respond to them, unless you give ``{feature: weight}``.
    rows
        The background points; by default all of the store's, or a sample of 4,096.
    groups, features, target, batch_size, accelerate
        As in `importance`. The target only names the outputs.
    constants
        A value for each column that the models take and no raster has, as ``{"depth": 0.15}``.
    time
        The date or year to map, if the store was extracted by date.
    bounds
        West, south, east and north in the rasters' CRS; by default their whole extent.
    step
        Map every n-th row and column. Each cell still gets its patch at full resolution.
    mask
        Polygons, or a raster that is neither 0 nor missing where the map is wanted; as a path or
        an object, in any CRS. Cells outside it are NaN, and are neither read nor predicted.
    out
        A zarr folder or URL to write to, in bounded memory. The same call resumes it.
    overwrite
        Start afresh, replacing whatever map or unfinished run is at ``out``.
    progress
        Whether to show a bar; by default in terminals and notebooks.
    compute
        False returns a lazy map, after explaining the background and checking the rasters.

    Returns
    -------
    Dataset
        ``prediction`` (y, x) is in the target's units, and ``attribution`` (feature, y, x) on the
        method's ``scale``. ``attribution_error`` (feature) and the attribute ``error`` hold its
        measured error. ``dominant`` (y, x) is the number of the feature with the largest absolute
        value, or NaN where that is in doubt. Classes add ``label``, and several targets ``target``.

        A cell is NaN if its centre lacks a layer that every training point has, or if a model
        refuses it. A warning counts those, and ``missing_layer`` and ``unpredicted`` mark them.

        Several models add ``prediction_sd``, and ``before`` adds ``prediction_before``. Gradients
        add ``attribution_gap``, by which their sum misses the prediction. Applicability adds
        ``dissimilarity``, ``applicable``, ``most_dissimilar`` and ``n_out_of_range``, all (y, x),
        and the attribute ``threshold``.

    Examples
    --------
    >>> import tempfile, patchimp as pi
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rasters, points = pi.datasets.landscape(folder, points=50)
    ...     store = pi.extract(rasters / "slope.tif", points, window=1)
    ...     maps = pi.map_attribution(lambda x: 2 * x[:, 0, 0, 0], store, rasters, step=10)
    >>> maps["attribution"].dims
    ('feature', 'y', 'x')
    """
    destination = Destination(out, overwrite, compute)
    call = plan_map(
        models,
        store,
        rasters,
        method,
        before=before,
        applicability=applicability,
        rows=rows,
        groups=groups,
        features=features,
        constants=constants,
        time=time,
        bounds=bounds,
        step=step,
        mask=mask,
        target=target,
        batch_size=batch_size,
        accelerate=accelerate,
    )
    if destination.holds_result_whole:
        remedy = "Pass out='maps.zarr' to write it to disk as it comes, or a larger `step`."
        check_fits("The map", call.schema.large_bytes, COPIES_AT_PEAK, remedy)
    scheduler = Scheduler.current(progress)
    job = prepare_map(call, scheduler, to_resume=out is not None)
    maps = run_job(job, scheduler, destination)
    if compute:
        warn_of_blanks(maps)
    return maps
