"""Data to try patchimp on: a synthetic landscape, and a real field in Denmark."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, require, whole_number
from patchimp._folders.location import Location

__all__ = ["Landscape", "landscape", "vindum"]

_SIDE, _CELL, _WEST, _NORTH, _CRS = 200, 10.0, 500_000.0, 6_202_000.0, "EPSG:32632"
_MARGIN = 8
_GEOLOGY_EFFECT = {10: -0.2, 20: 0.0, 30: 0.2}

_VINDUM_URL = (
    "https://raw.githubusercontent.com/anbm-dk/obliquer/"
    "2bf0c171cf0f6202f5f9ff0df41be6a7523b61d5/data-raw/"
)
_VINDUM_SHA256 = """
cov/DVI.tif efbfba40b1608f6e1baa915d4441ca46fde1447796522d99e31dd9651169969c
cov/ECa.tif c5c1ef4fdab81e0f3222b960c5972fb51e79c3ee9cf3791bbe4da5ff1020c050
cov/NDVI.tif cdf011757ca5e23ef76b1f7a29ae841f48a66282cbefc0450922983e2fe6e5d3
cov/RVI.tif 88bdd201b72217618e65cfabc771756c525997380ac9fa2dc0db8867f7ed9e0c
cov/SAVI.tif 0e976cbdd44f8966dc631b7cd13b361907107f25f879bf2aef50c96555ff30e0
cov/aspcos.tif faaee0220a1303f62cacb5e3c4e93fb0412de028f17b3229ce87af560bcfb348
cov/aspsin.tif 1c003f31353028122d0d15e459ae5005a14a96b7306da60b87e5c62d2ef3653c
cov/bluespot.tif 012ad9518692a099e36bd65e1404c31b77098fef4ec2554516030e2797d69baf
cov/curvplan.tif eda94366bd38af43664fea422dc9679ab421be68a8ea3d6e664db4bf2c9e76b5
cov/curvprof.tif 477c18ca0b1155c614bc0cb336d845da66cc7bcbed7c8ee378c9ea50bf3d0379
cov/elevation.tif d1b8f9d03ad0fe181594ae118fafb3358101c2cb7d5c8aad7f8524305b748323
cov/flowaccu.tif e69aca120b845ade607fd192de96e1dbdeb7c6bb441345064e8db717a8ef7d7e
cov/midslope.tif 15cec11a7229078affc9efc4972c27798ebb95f418c2d93aec2195e864324002
cov/mrvbf.tif 098887b402eeca93e04a88194a4755248aff20d2a7aa414744b1aa5417e4105a
cov/sagawi.tif bfe08e8327e0d8c9dae35dd2a8802a609f38c638ec08588acfcfe194cfa0e03a
cov/slfactor.tif 5b101ce61f3cb8cf6991ad51c9f2f967e60edc6947dffa68631d70de57736fff
cov/slope.tif c0bacc8ef35e9a7b8d81a5d5d182d8d5402abc746d3b0c80b75bba05eed87dd3
cov/twi.tif 0a0f3a26ef4f63949d0fb8236e1c71123d98792b276c849a74dea583ea03fb8c
cov/valdepth.tif 209461b97bfbeb334412c5da1e1da5a709d8913a1a16db26a3368828ca6c7b8f
shapefiles/TrainPoint.dbf 171941406464a82b757f31494cc368918148ce18fa09164603da50c5564aa0a3
shapefiles/TrainPoint.shp 8680b822ce8496310aaedac8aa0532bb674a109d3179c2d54e894d39ad86a653
shapefiles/TrainPoint.shx bb1e38a9d86e2b40f99dab8a40f82de82a3fb7e7cd238c83f361def2e4822067
shapefiles/ValidationPoint.dbf 03889d673d724f3ec40724faed5f44a1d9629a1d3754a7a6b5b935c49ff2fde8
shapefiles/ValidationPoint.shp 52ca7bdf22e4f1bbf582aa7f3fa4256ceca230ff206973473a78fda9c627780e
shapefiles/ValidationPoint.shx 724b6e89f484ea18f36975f90b62c4d0472debe341cf7c3950bd9cf8462353ff
"""


class Landscape(NamedTuple):
    """Where a data set's folder of rasters and its table of points are: ``rasters, points``."""

    rasters: Path
    points: Path


def landscape(folder: str | os.PathLike[str], *, points: int = 400, seed: int = 0) -> Landscape:
    """Write a small synthetic landscape whose drivers are known.

    The folder ``rasters`` gets six GeoTIFFs of 200 x 200 cells of 10 m: ``elevation``, its
    ``slope``, ``wetness``, ``ndvi``, ``noise`` and the categorical ``geology`` (10, 20, 30).
    ``points.csv`` has the columns ``id``, ``x``, ``y``, ``carbon``, ``present``, ``split``
    ("train" or "test", 70 to 30) and ``fold`` (0 to 4). Windows up to 17 cells are complete.

    Let W be the mean wetness of the 5 x 5 cells around a point and N the ndvi of its own cell, both
    standardised. G is -0.2, 0 or 0.2, by its geology. Then:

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
    >>> import tempfile, pandas as pd, patchimp as pi
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pd.read_csv(pi.datasets.landscape(folder, points=50).points).shape
    (50, 7)
    """
    count = whole_number("points", points, most=(_SIDE - 2 * _MARGIN) ** 2)
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    paths = Landscape(
        Path(folder).expanduser() / "rasters", Path(folder).expanduser() / "points.csv"
    )
    layers = _layers(rng)
    table = _sample(layers, count, rng).to_csv(index=False).encode()
    _check_own(paths, list(layers), table)
    paths.rasters.mkdir(parents=True, exist_ok=True)
    for name, values in layers.items():
        _write_layer(paths.rasters / f"{name}.tif", values, _checksum(table))
    paths.points.write_bytes(table)
    return paths


def vindum(folder: str | os.PathLike[str] | None = None) -> Landscape:
    """Fetch soil organic matter and 19 covariates for the Vindum field in Denmark (5 MB).

    The rasters have cells of 1.6 m in EPSG:25832. ``Vindum_SOM.csv`` has 285 points, with the
    columns ``ID``, ``UTMX``, ``UTMY``, ``SOM`` (%), ``logSOM`` and ``dataset``, the authors' split
    into "Training" and "Validation". It is made from their shapefiles, which takes the extra
    ``patchimp[vector]``.

    The files come from the authors' repository, github.com/anbm-dk/obliquer, and are checked
    against checksums. To work offline, set ``PATCHIMP_VINDUM`` to a folder or URL that holds that
    repository's ``cov`` and ``shapefiles``.

    The data are by Anders Bjørn Møller (Aarhus University), under the repository's MIT licence.
    Cite Møller, Beucher, Pouladi and Greve (2020), SOIL 6, 269-289, doi:10.5194/soil-6-269-2020.

    Parameters
    ----------
    folder : path, optional
        Where to keep the files; by default, the user's cache. They are fetched once.

    Returns
    -------
    Landscape
        The paths ``rasters`` and ``points``.
    """
    import pooch

    pyogrio = require("pyogrio", "vector", "Reading the Vindum points")
    require("geopandas", "vector", "Reading the Vindum points")
    root = Path(folder or pooch.os_cache("patchimp") / "vindum").expanduser()
    source = os.environ.get("PATCHIMP_VINDUM") or _VINDUM_URL
    for name, checksum in map(str.split, _VINDUM_SHA256.strip().splitlines()):
        _fetch(f"{source.rstrip('/')}/{name}", checksum, root / name, is_cache=folder is None)
    paths = Landscape(root / "cov", root / "Vindum_SOM.csv")
    if not paths.points.exists():
        table = pd.concat(
            _vindum_table(pyogrio.read_dataframe(root / "shapefiles" / f"{name}Point.shp"), split)
            for name, split in (("Train", "Training"), ("Validation", "Validation"))
        )
        Location(paths.points).write(table.sort_values("ID").to_csv(index=False).encode())
    return paths


def _fetch(source: str, checksum: str, path: Path, is_cache: bool) -> None:
    import pooch

    if path.exists() and not is_cache and pooch.file_hash(str(path)) != checksum:
        raise PatchimpError(
            f"{path} is not the published file. Delete it or choose another folder."
        )

    def copy(original: str, destination: str, _: Any) -> None:
        shutil.copyfile(Path(original).expanduser(), destination)

    try:
        downloader = None if "://" in source else copy
        pooch.retrieve(source, checksum, path.name, path.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        raise PatchimpError(
            f"Could not fetch {source} ({error}). Try again, or set PATCHIMP_VINDUM to a copy of "
            "the folder data-raw of github.com/anbm-dk/obliquer."
        ) from error


def _vindum_table(shapes: Any, split: str) -> pd.DataFrame:
    x, y = shapes.geometry.x.round(4), shapes.geometry.y.round(4)
    measured = {"SOM": shapes["humus"], "logSOM": shapes["ln_humus"]}
    return pd.DataFrame(
        {"ID": shapes["ID"].astype(int), "UTMX": x, "UTMY": y, **measured, "dataset": split}
    )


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


def _write_layer(path: Path, values: np.ndarray, points_checksum: str) -> None:
    import rasterio

    transform = rasterio.Affine(_CELL, 0, _WEST, 0, -_CELL, _NORTH)
    with rasterio.open(
        path, "w", "GTiff", _SIDE, _SIDE, 1, _CRS, transform, values.dtype
    ) as raster:
        raster.write(values, 1)
        raster.update_tags(source=__name__, points=points_checksum)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _check_own(paths: Landscape, layers: list[str], table: bytes) -> None:
    """Refuse to replace a user's own ``slope.tif``, or a ``points.csv`` that they have edited."""

    def start(path: Path) -> bytes:
        return Location(path).read(0, 10**7)

    rasters = filter(Path.exists, (paths.rasters / f"{name}.tif" for name in layers))
    contents = {path: start(path) for path in rasters}
    theirs = [path for path, content in contents.items() if __name__.encode() not in content]
    points = start(paths.points) if paths.points.exists() else table
    if points != table and _checksum(points).encode() not in b"".join(contents.values()):
        theirs.append(paths.points)
    if theirs:
        raise PatchimpError(
            f"{theirs[0]} exists and is not part of the synthetic landscape. Choose another folder."
        )
