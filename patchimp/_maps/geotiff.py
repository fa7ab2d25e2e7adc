"""Write a map as cloud-optimised GeoTIFFs that open in a GIS with their names and colours."""

import filecmp
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
import rioxarray  # noqa: F401  (it registers the `rio` accessor)
import xarray as xr
from dask.array.core import normalize_chunks, slices_from_chunks
from rasterio._err import CPLE_BaseError
from rasterio.windows import Window

from patchimp._core.errors import PatchimpError, listing
from patchimp._core.lazy import read_here
from patchimp._core.names import SafeNames
from patchimp._folders.location import Location, explained_writes
from patchimp._report.dominant import dominant_feature
from patchimp._report.palette import feature_colours

LAYERS = ("prediction", "attribution", "dominant")
_BLOCK = 256
_CACHE_BYTES = 128 << 20  # GDAL would take a twentieth of the machine's memory
_UNCHANGED = "The files that were there are as they were."


def to_geotiff(
    maps: xr.Dataset, folder: str | os.PathLike[str], *, overwrite: bool = False
) -> list[Path]:
    """Write a map as cloud-optimised GeoTIFFs, in bounded memory.

    ``prediction.tif`` has a band for each output, and ``attribution.tif`` one for each feature.
    ``dominant.tif`` has the features' colours, and their names in ``dominant.tif.aux.xml``. With
    classes or several targets, each has its own attribution and dominant file.

    Parameters
    ----------
    maps
        From `map_attribution` or `open_result`.
    folder
        A folder on disk, which is made if need be.
    overwrite
        Replace files of those names.

    Returns
    -------
    list of Path
        The GeoTIFFs. None appears until all are whole.

    Examples
    --------
    >>> import tempfile, patchimp as pi
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rasters, points = pi.datasets.landscape(folder, points=50)
    ...     store = pi.extract(rasters / "slope.tif", points, window=1)
    ...     maps = pi.map_attribution(lambda x: x[:, 0, 0, 0], store, rasters, step=10)
    ...     [path.name for path in pi.to_geotiff(maps, f"{folder}/maps")]
    ['prediction.tif', 'attribution.tif', 'dominant.tif']
    """
    layers = dict(_layers(maps))
    check_free([on_disk(folder) / name for name in layers if not overwrite])
    return write_geotiffs(maps, folder, overwrite)


def on_disk(folder: str | os.PathLike[str]) -> Path:
    if not (location := Location(folder)).is_local or location.is_file():
        raise PatchimpError(f"GeoTIFFs are written to a folder on disk, and {folder} is not one.")
    return Path(location.path)


def check_free(paths: list[Path]) -> None:
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise PatchimpError(
            f"{taken[0].parent} already holds {listing(path.name for path in taken)}. Choose "
            "another folder, or pass overwrite=True (--overwrite) to replace them."
        )


def write_geotiffs(maps: xr.Dataset, folder: str | os.PathLike[str], overwrite: bool) -> list[Path]:
    """Without ``overwrite``, a file may be there only if it is just what would be written."""
    folder, layers = on_disk(folder), dict(_layers(maps))
    with explained_writes(Location(folder), _UNCHANGED):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".patchimp-", dir=folder) as scratch:
            for name, layer in layers.items():
                _write(layer, maps, Path(scratch, name))
            new = [name for name in layers if overwrite or not _is_same(scratch, folder, name)]
            check_free([folder / name for name in new if not overwrite])
            for name in new:
                # GDAL would go on reading an old file's statistics and overviews.
                for sidecar in (f"{name}.aux.xml", f"{name}.ovr") * overwrite:
                    (folder / sidecar).unlink(missing_ok=True)
                for made in (Path(scratch, f"{name}.aux.xml"), Path(scratch, name)):
                    if made.exists():
                        made.replace(folder / made.name)
    return [folder / name for name in layers]


def _is_same(scratch: str, folder: Path, name: str) -> bool:
    return (folder / name).is_file() and filecmp.cmp(Path(scratch, name), folder / name, False)


def _layers(maps: Any) -> Iterator[tuple[str, xr.DataArray]]:
    """Each file's name and values."""
    is_map = isinstance(maps, xr.Dataset) and {"y", "x", "feature"} <= set(maps.dims)
    if not is_map or not set(LAYERS) <= set(maps):
        raise PatchimpError(
            "to_geotiff takes a whole result of map_attribution. Write a part of one with "
            "rioxarray, as in maps['prediction'].rio.to_raster('prediction.tif')."
        )
    names = SafeNames(())
    for name in (*LAYERS, "attribution_gap"):
        if name not in maps:
            continue
        # From the values, as the numbers in `dominant` go stale if features are selected.
        layer = maps["attribution" if name == "dominant" else name].rename(name)
        outputs = [dim for dim in ("label", "target") if dim in layer.dims]
        if name not in ("attribution", "dominant") or not outputs:
            yield f"{name}.tif", layer
            continue
        for own in layer.transpose(*outputs, ...):
            yield f"{names.new(f'{name}_{own[outputs[0]].item()}')}.tif", own


def _write(layer: xr.DataArray, maps: xr.Dataset, path: Path) -> None:
    """GDAL makes a cloud-optimised file only as a copy, so a plain one comes first."""
    features = [str(name) for name in maps["feature"].values]
    is_dominant, plain = layer.name == "dominant", path.with_suffix(".plain")
    bands = layer if layer.ndim == 3 else layer.expand_dims(band=[layer.name])
    bands = bands.transpose(..., "y", "x")
    dtype: Any = np.min_scalar_type(len(features)) if is_dominant else np.dtype(np.float32)
    nodata = np.iinfo(dtype).max if is_dominant else np.nan
    profile = {"crs": maps.rio.crs, "transform": maps.rio.transform(recalc=True), "nodata": nodata}
    titles = ["dominant"] if is_dominant else [str(own) for own in bands[bands.dims[0]].values]
    profile |= {"count": len(titles), "height": bands.shape[1], "width": bands.shape[2]}
    profile |= {"tiled": True, "interleave": "band", "sparse_ok": True, "bigtiff": "if_safer"}
    chunks = normalize_chunks(bands.chunks or _BLOCK, bands.shape)
    try:
        with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
            with rasterio.open(plain, "w", "GTiff", dtype=dtype, **profile) as file:
                file.descriptions = titles
                if is_dominant:
                    colours = map(bytes.fromhex, (c[1:] for c in feature_colours(len(features))))
                    file.write_colormap(1, dict(enumerate(map(tuple, colours))))
                    file.update_tags(1, **{f"class_{n}": own for n, own in enumerate(features)})
                for rows, cols in slices_from_chunks(chunks[1:]):
                    [cells] = read_here(bands.data[:, rows, cols])
                    if is_dominant:
                        cells = np.nan_to_num(dominant_feature(cells, axis=0), nan=nodata)[None]
                    window = Window.from_slices(rows, cols)
                    file.write(cells.astype(dtype, copy=False), window=window)
            options = {"blocksize": _BLOCK, "compress": "deflate", "bigtiff": "if_safer"}
            options |= {"resampling": "mode"} if is_dominant else {"resampling": "average"}
            options |= {} if is_dominant else {"predictor": "yes"}
            rasterio.shutil.copy(plain, path, "COG", num_threads="all_cpus", **options)
    except CPLE_BaseError as error:
        raise OSError(str(error)) from error
    plain.unlink()
    if is_dominant:
        _write_names(features, Path(f"{path}.aux.xml"))


def _write_names(names: list[str], path: Path) -> None:
    """A GeoTIFF has no place for the names of classes, so GDAL and QGIS look beside it."""
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for name in names:
        ElementTree.SubElement(categories, "Category").text = name
    path.write_bytes(ElementTree.tostring(root, encoding="utf-8"))
