"""Data to try patchimp on: a synthetic landscape, and a real field in Denmark."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, whole_number

__all__ = ["Landscape", "landscape"]

_SIDE, _CELL, _WEST, _NORTH, _CRS = 200, 10.0, 500_000.0, 6_202_000.0, "EPSG:32632"
_MARGIN = 8
_GEOLOGY_EFFECT = {10: -0.2, 20: 0.0, 30: 0.2}


class Landscape(NamedTuple):
    """Where a data set's folder of rasters and its table of points are."""

    rasters: Path
    points: Path


def landscape(folder: str | os.PathLike[str], *, points: int = 400, seed: int = 0) -> Landscape:
    """Write a small synthetic landscape whose drivers are known.

    The folder ``rasters`` gets six GeoTIFFs of 200 x 200 cells of 10 m: ``elevation``, its
    ``slope``, ``wetness``, ``ndvi``, ``noise`` and the categorical ``geology`` (10, 20, 30).
    ``points.csv`` has the columns ``id``, ``x``, ``y``, ``carbon``, ``present``, ``split``
    ("train" or "test", 70 to 30) and ``fold`` (0 to 4). Windows up to 17 cells are complete.

    With W the mean wetness of the 5 x 5 cells about a point and N the ndvi of its own cell, both
    standardised, and G -0.2, 0 or 0.2 by geology::

        log(carbon) = 1.2 + 0.45 W + 0.25 N + G + error        (the error's sd is 0.1)
        logit P(present) = 5 (0.45 W + 0.25 N + G)

    So wetness matters most, then ndvi, then geology. Elevation, slope and noise play no part.

    Parameters
    ----------
    folder : path
        Made if need be. A file in it that this function did not write is never replaced.
    points : int
        How many points to sample, each in a cell of its own.
    seed : int
        The same seed gives the same files.

    Returns
    -------
    Landscape
        The paths ``rasters`` and ``points``.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pd.read_csv(landscape(folder, points=50).points).shape
    (50, 7)
    """
    count = whole_number("points", points, most=(_SIDE - 2 * _MARGIN) ** 2)
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    paths = Landscape(
        Path(folder).expanduser() / "rasters", Path(folder).expanduser() / "points.csv"
    )
    layers = _layers(rng)
    _check_own(paths, list(layers))
    paths.rasters.mkdir(parents=True, exist_ok=True)
    for name, values in layers.items():
        _write_layer(paths.rasters / f"{name}.tif", values)
    _sample(layers, count, rng).to_csv(paths.points, index=False)
    return paths


def _layers(rng: np.random.Generator) -> dict[str, np.ndarray]:
    from scipy.ndimage import gaussian_filter

    def field(smoothness: float) -> np.ndarray:
        return _standardised(gaussian_filter(rng.normal(size=(_SIDE, _SIDE)), smoothness))

    elevation = 120 + 15 * field(10)
    continuous = {
        "elevation": elevation,
        "slope": np.degrees(np.arctan(np.hypot(*np.gradient(elevation, _CELL)))),
        "wetness": 8 + 1.5 * field(4) + field(0.8),
        "ndvi": 0.55 + 0.1 * field(2.5),
        "noise": field(2),
    }
    rock = field(8)
    classes = np.digitize(rock, np.quantile(rock, [1 / 3, 2 / 3]))
    geology = np.array(list(_GEOLOGY_EFFECT), np.uint8)[classes]
    return {name: v.astype(np.float32) for name, v in continuous.items()} | {"geology": geology}


def _sample(layers: dict[str, np.ndarray], count: int, rng: np.random.Generator) -> pd.DataFrame:
    from scipy.ndimage import uniform_filter

    inner = _SIDE - 2 * _MARGIN
    rows, cols = np.add(np.divmod(rng.choice(inner**2, count, replace=False), inner), _MARGIN)
    signal = (
        0.45 * _standardised(uniform_filter(layers["wetness"], 5))[rows, cols]
        + 0.25 * _standardised(layers["ndvi"])[rows, cols]
        + np.array([_GEOLOGY_EFFECT[code] for code in layers["geology"][rows, cols]])
    )
    order = np.arange(count)
    return pd.DataFrame(
        {
            "id": [f"P{number:04d}" for number in order],
            "x": (_WEST + _CELL * (cols + rng.uniform(0.1, 0.9, count))).round(1),
            "y": (_NORTH - _CELL * (rows + rng.uniform(0.1, 0.9, count))).round(1),
            "carbon": np.exp(1.2 + signal + rng.normal(0, 0.1, count)).round(3),
            "present": rng.logistic(size=count) < 5 * signal,
            "split": np.where(rng.permutation(order) < 0.7 * count, "train", "test"),
            "fold": rng.permutation(order) % 5,
        }
    )


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


def _write_layer(path: Path, values: np.ndarray) -> None:
    import rasterio

    transform = rasterio.Affine(_CELL, 0, _WEST, 0, -_CELL, _NORTH)
    with rasterio.open(
        path, "w", "GTiff", _SIDE, _SIDE, 1, _CRS, transform, values.dtype
    ) as raster:
        raster.write(values, 1)
        raster.update_tags(source=__name__)


def _check_own(paths: Landscape, layers: list[str]) -> None:
    """Refuse to replace a user's own ``points.csv`` or ``slope.tif``."""
    marks = {paths.rasters / f"{name}.tif": __name__.encode() for name in layers}
    marks[paths.points] = b"id,x,y,carbon,present,split,fold"
    for path, mark in marks.items():
        if path.exists() and (path.stat().st_size > 1e7 or mark not in path.read_bytes()):
            raise PatchimpError(
                f"{path} exists and is not part of the synthetic landscape. Choose another folder."
            )
