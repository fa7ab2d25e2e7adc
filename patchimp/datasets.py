"""Data to try patchimp on: a synthetic landscape, and a real field in Denmark."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, require, whole_number
from patchimp._folders.location import Location

__all__ = ["Landscape", "landscape", "vindum"]

# The grid of the synthetic landscape.
_SIDE = 200  # cells
_CELL_SIZE = 10.0  # metres
_WEST = 500_000.0
_NORTH = 6_202_000.0
_CRS = "EPSG:32632"
_MARGIN = 8  # cells at each edge that hold no point
_INNER_SIDE = _SIDE - 2 * _MARGIN
# No file of the landscape is larger, so no more is read to tell whether a file is one of them.
_LARGEST_FILE_SIZE = 10**7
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
shapefiles/Vindum_field.dbf d3075283cc1537fcfc2099d5cc0e4ff4634f6a5950e1744476ddfa7e1e468af1
shapefiles/Vindum_field.prj 08570be1b2883d322ec273d0a8666870f997975bfd2453244d322f7152685c36
shapefiles/Vindum_field.shp eb09b726b00003eac77bef6ed2c3d339ee1cf0090f6630eeca61b5050b1d3c6e
shapefiles/Vindum_field.shx 447a7ca13a08fa70c18abe3c1d5068c0f0254610d221fb8816675f243e29bc4e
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
    point_count = whole_number("points", points, most=_INNER_SIDE**2)
    rng = np.random.default_rng(whole_number("seed", seed, least=0))
    root = Path(folder).expanduser()
    paths = Landscape(root / "rasters", root / "points.csv")
    layers = _draw_layers(rng)
    points_csv = _draw_points(layers, point_count, rng).to_csv(index=False).encode()
    _check_replaceable(paths, list(layers), points_csv)
    paths.rasters.mkdir(parents=True, exist_ok=True)
    for name, cells in layers.items():
        _write_layer(paths.rasters / f"{name}.tif", cells, _checksum(points_csv))
    paths.points.write_bytes(points_csv)
    return paths


def vindum(folder: str | os.PathLike[str] | None = None) -> Landscape:
    """Fetch soil organic matter and 19 covariates for the Vindum field in Denmark (5 MB).

    The rasters have cells of 1.6 m in EPSG:25832. ``Vindum_SOM.csv`` has 285 points, with the
    columns ``ID``, ``UTMX``, ``UTMY``, ``SOM`` (%), ``logSOM`` and ``dataset``, the authors' split
    into "Training" and "Validation". It is made from their shapefiles, which takes the extra
    ``patchimp[vector]``. The field's outline is ``shapefiles/Vindum_field.shp`` in the same folder.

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

    require("pyogrio", "vector", "Reading the Vindum points")
    require("geopandas", "vector", "Reading the Vindum points")
    root = Path(folder or pooch.os_cache("patchimp") / "vindum").expanduser()
    repository = (os.environ.get("PATCHIMP_VINDUM") or _VINDUM_URL).rstrip("/")
    for line in _VINDUM_SHA256.strip().splitlines():
        name, checksum = line.split()
        _fetch(f"{repository}/{name}", checksum, root / name, is_cache=folder is None)
    paths = Landscape(root / "cov", root / "Vindum_SOM.csv")
    if not paths.points.exists():
        training = _vindum_table(root / "shapefiles" / "TrainPoint.shp", "Training")
        validation = _vindum_table(root / "shapefiles" / "ValidationPoint.shp", "Validation")
        table = pd.concat([training, validation]).sort_values("ID")
        Location(paths.points).write(table.to_csv(index=False).encode())
    return paths


def _fetch(origin: str, checksum: str, path: Path, is_cache: bool) -> None:
    """Download or copy a file from the URL or path ``origin`` to ``path``, unless it is there.

    A file there with another checksum is replaced in the cache, and refused in a user's folder.
    """
    import pooch

    if path.exists() and not is_cache and pooch.file_hash(str(path)) != checksum:
        raise PatchimpError(
            f"{path} is not the published file. Delete it or choose another folder."
        )
    downloader = None if "://" in origin else _copy_file
    try:
        pooch.retrieve(origin, checksum, path.name, path.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        raise PatchimpError(
            f"Could not fetch {origin} ({error}). Try again, or set PATCHIMP_VINDUM to a copy of "
            "the folder data-raw of github.com/anbm-dk/obliquer."
        ) from error


def _copy_file(origin: str, destination: str, _pooch: object) -> None:
    """Copy a local file. The arguments are those with which pooch calls a downloader."""
    shutil.copyfile(Path(origin).expanduser(), destination)


def _vindum_table(shapefile: Path, split: str) -> pd.DataFrame:
    """Read one of the authors' shapefiles as rows of the table of points, marked with its split."""
    import pyogrio

    samples = pyogrio.read_dataframe(shapefile)
    return pd.DataFrame(
        {
            "ID": samples["ID"].astype(int),
            "UTMX": samples.geometry.x.round(4),
            "UTMY": samples.geometry.y.round(4),
            "SOM": samples["humus"],
            "logSOM": samples["ln_humus"],
            "dataset": split,
        }
    )


def _draw_layers(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw the layers of the synthetic landscape, each shaped (row, col), by their names."""
    from scipy.ndimage import gaussian_filter

    def smooth_field(blur_in_cells: float) -> np.ndarray:
        white_noise = rng.normal(size=(_SIDE, _SIDE))
        return _standardised(gaussian_filter(white_noise, blur_in_cells))

    elevation = 120 + 15 * smooth_field(10)
    steepness = np.hypot(*np.gradient(elevation, _CELL_SIZE))
    quantities = {
        "elevation": elevation,
        "slope": np.degrees(np.arctan(steepness)),
        "wetness": 8 + 1.5 * smooth_field(4) + smooth_field(0.8),
        "ndvi": 0.55 + 0.1 * smooth_field(2.5),
        "noise": smooth_field(2),
    }
    layers = {name: cells.astype(np.float32) for name, cells in quantities.items()}
    # The three classes of geology are the thirds of one more field.
    rock = smooth_field(8)
    tercile_of_cell = np.digitize(rock, np.quantile(rock, [1 / 3, 2 / 3]))
    geology_codes = np.array(list(_GEOLOGY_EFFECT), np.uint8)
    return layers | {"geology": geology_codes[tercile_of_cell]}


def _draw_points(
    layers: dict[str, np.ndarray], point_count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Draw points in distinct cells of the layers, and their targets as `landscape` describes."""
    from scipy.ndimage import uniform_filter

    flat_inner_cells = rng.choice(_INNER_SIDE**2, point_count, replace=False)
    rows = _MARGIN + flat_inner_cells // _INNER_SIDE
    cols = _MARGIN + flat_inner_cells % _INNER_SIDE
    wetness_nearby = _standardised(uniform_filter(layers["wetness"], size=5))[rows, cols]
    standardised_ndvi = _standardised(layers["ndvi"])[rows, cols]
    geology_effect = np.array([_GEOLOGY_EFFECT[code] for code in layers["geology"][rows, cols]])
    signal = 0.45 * wetness_nearby + 0.25 * standardised_ndvi + geology_effect
    point_numbers = np.arange(point_count)
    return pd.DataFrame(
        {
            "id": [f"P{number:04d}" for number in point_numbers],
            "x": (_WEST + _CELL_SIZE * (cols + rng.uniform(0.1, 0.9, point_count))).round(1),
            "y": (_NORTH - _CELL_SIZE * (rows + rng.uniform(0.1, 0.9, point_count))).round(1),
            "carbon": np.exp(1.2 + signal + rng.normal(0, 0.1, point_count)).round(3),
            "present": rng.logistic(size=point_count) < 5 * signal,
            "split": np.where(rng.permutation(point_numbers) < 0.7 * point_count, "train", "test"),
            "fold": rng.permutation(point_numbers) % 5,
        }
    )


def _standardised(cells: np.ndarray) -> np.ndarray:
    return (cells - cells.mean()) / cells.std()


def _write_layer(path: Path, cells: np.ndarray, points_checksum: str) -> None:
    """Write a layer as a GeoTIFF, with tags by which it and its table are later known as ours."""
    import rasterio

    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        width=_SIDE,
        height=_SIDE,
        count=1,
        crs=_CRS,
        transform=rasterio.Affine(_CELL_SIZE, 0, _WEST, 0, -_CELL_SIZE, _NORTH),
        dtype=cells.dtype,
    ) as raster:
        raster.write(cells, indexes=1)
        raster.update_tags(source=__name__, points=points_checksum)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _check_replaceable(paths: Landscape, layer_names: list[str], new_csv: bytes) -> None:
    """Refuse to replace a ``slope.tif`` of the user's, or a ``points.csv`` that they have edited.

    Our rasters are tagged with this module's name, and with the checksum of their table of points.
    """
    old_raster_bytes = []
    for name in layer_names:
        path = paths.rasters / f"{name}.tif"
        if path.exists():
            content = Location(path).read(0, _LARGEST_FILE_SIZE)
            if __name__.encode() not in content:
                raise _not_of_landscape(path)
            old_raster_bytes.append(content)
    if paths.points.exists():
        old_csv = Location(paths.points).read(0, _LARGEST_FILE_SIZE)
        old_checksum = _checksum(old_csv).encode()
        is_unedited = any(old_checksum in content for content in old_raster_bytes)
        if old_csv != new_csv and not is_unedited:
            raise _not_of_landscape(paths.points)


def _not_of_landscape(path: Path) -> PatchimpError:
    return PatchimpError(
        f"{path} exists and is not part of the synthetic landscape. Choose another folder."
    )
