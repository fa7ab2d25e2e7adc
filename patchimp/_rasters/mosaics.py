"""Recognise files that are tiles of one raster, and read them as one through a GDAL VRT."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from rasterio.dtypes import dtype_rev, typename_fwd

from patchimp._core.errors import PatchimpError
from patchimp._core.names import repeated
from patchimp._rasters.files import FileBand, FileSource
from patchimp._rasters.grid import GRID_TOLERANCE, Grid, Tile
from patchimp._rasters.paths import file_name
from patchimp._rasters.raster import Raster

# The ways in which a file's name says that it is a tile, and not which layer it holds.
_PLACE_MARK = re.compile(
    r"""
    -?\d{10}-\d{10}$                            # Earth Engine's first row and column
    | (?:^|[-_ ]) (?:
        [NS]\d+(?:_00)?_?[EW]\d+(?:_00)?        # N50E010
        | [EW]\d+_?[NS]\d+                      # E40N30
        | \d+[NS]_?\d+[EW] | \d+[EW]_?\d+[NS]   # 50N_010E
        | h\d+v\d+ | x\d+_?y\d+                 # h18v03
        | r(?:ow)?_?\d+_?c(?:ol)?_?\d+          # row1_col2
        | tile(?:[-_]?\d+){1,2}                 # tile_7
    ) (?=$|[-_ ])
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Two last numbers may be a row and a column, but as well two depths, or a year and a month.
_TWO_NUMBERS = re.compile(r"(?:^|[-_])(\d+)[-_](\d+)$")


class Mosaic(NamedTuple):
    raster: Raster
    stem: str
    """What the names of its files have in common."""
    tile_rasters: list[Raster]


class NotTilesError(PatchimpError):
    """Some rasters cannot be joined into one."""


def find_mosaics(rasters: Sequence[Raster]) -> list[Mosaic]:
    """Join the rasters that are tiles of one.

    Besides fitting together, they must say that they hold the same layers: by the names of their
    bands, or by names of files that differ only in a place. Clay in one county and sand in the
    next would fit together too.
    """
    rasters_by_stem_and_layers: dict[tuple[str, ...], list[Raster]] = defaultdict(list)
    for raster in rasters:
        if type(raster.source) is FileSource:
            rasters_by_stem_and_layers[_stem_without_place(raster), *raster.layers].append(raster)

    mosaics = []
    for (stem, *_), tile_rasters in rasters_by_stem_and_layers.items():
        if len(tile_rasters) < 2:
            continue
        try:
            grid, tiles = _layout(tile_rasters)
        except NotTilesError:
            continue
        if _numbers_are_places(tile_rasters, tiles):
            joined = _joined(tile_rasters, grid, tiles)
            mosaics.append(Mosaic(joined, stem or "mosaic", tile_rasters))
    return mosaics


def join_tiles(tile_rasters: Sequence[Raster]) -> Raster:
    """Join rasters that the user has said are tiles of one, whatever their names."""
    return _joined(tile_rasters, *_layout(tile_rasters))


def _stem_without_place(raster: Raster) -> str:
    """Return the part of a file's name that all tiles of its raster would share.

    It is "" if no place is named but the bands name the layers, as any file names will do then.
    """
    stem = file_name(raster.label).stem
    for place_pattern in (_PLACE_MARK, _TWO_NUMBERS):  # such as N50E010, or 3_4
        if place_pattern.search(stem):
            return place_pattern.sub("", stem).strip("-_ ")
    bands_name_layers = (
        len(raster.layers) > 1 and all(raster.layers) and not repeated(raster.layers)
    )
    return "" if bands_name_layers else stem


def _numbers_are_places(tile_rasters: Sequence[Raster], tiles: Sequence[Tile]) -> bool:
    """Tell whether names that end in two numbers, if these do, give each tile's row and column.

    They may count cells or tiles, from 0 or from 1, and either may come first.
    """
    stems = [file_name(raster.label).stem for raster in tile_rasters]
    if len(set(stems)) == 1 or all(_PLACE_MARK.search(stem) for stem in stems):
        return True
    endings = [_TWO_NUMBERS.search(stem) for stem in stems]
    if not any(endings):
        return True
    numbers_in_names = np.array(
        [ending.groups() for ending in endings if ending], float
    )  # (tile, 2)
    corner_cells = np.array([(tile.rows.start, tile.cols.start) for tile in tiles])  # (tile, 2)
    tile_indices = np.column_stack(
        [np.unique(starts, return_inverse=True)[1] for starts in corner_cells.T]
    )
    for places in (corner_cells, tile_indices, tile_indices + 1):
        if np.array_equal(numbers_in_names, places) or np.array_equal(
            numbers_in_names, np.fliplr(places)
        ):
            return True
    return False


def _layout(tile_rasters: Sequence[Raster]) -> tuple[Grid, list[Tile]]:
    """Return the grid that spans some rasters, and the tile that each fills on it.

    The tiles are in the rasters' order, and count from that grid's corner.
    """
    first = tile_rasters[0]
    tiles = []
    for raster in tile_rasters:
        if type(raster.source) is not FileSource:
            raise NotTilesError(f"{raster.label} is not a file that GDAL reads as one raster")
        if _bands_described(raster) != _bands_described(first):
            raise NotTilesError(
                f"{raster.label} and {first.label} differ in their bands, or in the bands' names, "
                "types, nodata codes or scales"
            )
        tile = _tile_on(first.grid, raster.grid)
        if tile is None:
            raise NotTilesError(f"{raster.label} and {first.label} are not on one north-up grid")
        tiles.append(tile)

    tops, bottoms = np.array([(tile.rows.start, tile.rows.stop) for tile in tiles]).T
    lefts, rights = np.array([(tile.cols.start, tile.cols.stop) for tile in tiles]).T
    for raster, (rows, cols) in zip(tile_rasters, tiles, strict=True):
        shares_rows = (tops < rows.stop) & (bottoms > rows.start)
        shares_cols = (lefts < cols.stop) & (rights > cols.start)
        if (shares_rows & shares_cols).sum() > 1:
            raise NotTilesError(f"{raster.label} overlaps another of them")
    spanning_tile = Tile(range(tops.min(), bottoms.max()), range(lefts.min(), rights.max()))
    tiles_from_corner = [
        tile.moved(-spanning_tile.rows.start, -spanning_tile.cols.start) for tile in tiles
    ]
    return first.grid.part(spanning_tile), tiles_from_corner


def _file_source(raster: Raster) -> FileSource:
    """Return the source of a raster that is known to be a file that GDAL reads."""
    assert isinstance(raster.source, FileSource)
    return raster.source


def _bands_described(raster: Raster) -> list[object]:
    """List what must be the same in every tile: the bands' names, codes, scales and types."""
    dtypes_and_alphas = [(band.dtype, band.is_alpha) for band in _file_source(raster).bands]
    return [raster.layers, raster.codings, dtypes_and_alphas]


def _tile_on(grid: Grid, other: Grid) -> Tile | None:
    """Return the cells of a grid that another covers, if both are north-up and their cells agree.

    `Grid.offset_of` would move tiles by turns of the globe, and so tear a mosaic of the world.
    """
    if other.crs != grid.crs or other.is_rotated or other.is_south_up or other.is_mirrored:
        return None
    corner_rows, corner_cols = other.corners()
    rows, cols = replace(grid, crs=None).to_cells(*other.to_world(corner_rows, corner_cols))
    top, left = round(rows[0]), round(cols[0])
    errors = [rows - corner_rows - top, cols - corner_cols - left]
    if np.abs(errors).max() > GRID_TOLERANCE:
        return None
    return Tile.at(top, left, other.height, other.width)


def _joined(tile_rasters: Sequence[Raster], grid: Grid, tiles: Sequence[Tile]) -> Raster:
    """Make the raster on a grid whose tiles are read from these rasters' files.

    Cells in no tile are masked. ``covered_tiles`` lists the tiles if there are such gaps.
    """
    first, sources = tile_rasters[0], [_file_source(raster) for raster in tile_rasters]
    has_gaps = sum(tile.size for tile in tiles) < grid.height * grid.width
    bands = []
    for band_of_each_tile in zip(*(source.bands for source in sources), strict=True):
        has_mask = has_gaps or any(band.has_mask for band in band_of_each_tile)
        bands.append(band_of_each_tile[0]._replace(has_mask=has_mask))
    label = f"the mosaic of {len(tiles):,} tiles that begins with {first.label}"
    source = FileSource(_vrt_text(grid, bands, sources, tiles), label, tuple(bands))
    covered_tiles = tuple(tiles) if has_gaps else None
    return replace(first, label=label, source=source, grid=grid, covered_tiles=covered_tiles)


def _vrt_text(
    grid: Grid, bands: Sequence[FileBand], sources: Sequence[FileSource], tiles: Sequence[Tile]
) -> str:
    """Write a VRT that passes the tiles' numbers on as they are. GDAL opens the text itself."""
    dataset = Element("VRTDataset", rasterXSize=str(grid.width), rasterYSize=str(grid.height))
    transform = grid.transform
    in_gdals_order = (
        transform.x_origin,
        transform.x_per_col,
        0,
        transform.y_origin,
        0,
        transform.y_per_row,
    )
    SubElement(dataset, "GeoTransform").text = ", ".join(map(str, in_gdals_order))
    for position, band in enumerate(bands):
        data_type = typename_fwd[dtype_rev[band.dtype]]
        vrt_band = SubElement(
            dataset, "VRTRasterBand", dataType=data_type, band=str(band.gdal_index)
        )
        for source, tile in zip(sources, tiles, strict=True):
            vrt_band.append(_vrt_source("SimpleSource", source, str(band.gdal_index), tile))
        if band.has_mask:
            mask = SubElement(SubElement(vrt_band, "MaskBand"), "VRTRasterBand", dataType="Byte")
            for source, tile in zip(sources, tiles, strict=True):
                mask.append(_vrt_mask_source(source, source.bands[position], tile))
    return tostring(dataset, encoding="unicode")


def _vrt_source(kind: str, source: FileSource, band: str, tile: Tile) -> Element:
    """Return the element of a VRT that puts a whole band of a file into a tile.

    ``kind`` is the element's tag, and ``band`` is GDAL's name for the band, such as "1" or
    "mask,1".
    """
    element = Element(kind)
    # A shared file would be read by several threads at once, which GDAL does not allow.
    SubElement(element, "SourceFilename", shared="0").text = _gdal_path(source.gdal_name)
    SubElement(element, "SourceBand").text = band
    size = {"xSize": str(len(tile.cols)), "ySize": str(len(tile.rows))}
    SubElement(element, "SrcRect", size, xOff="0", yOff="0")
    SubElement(element, "DstRect", size, xOff=str(tile.cols.start), yOff=str(tile.rows.start))
    return element


def _vrt_mask_source(source: FileSource, band: FileBand, tile: Tile) -> Element:
    """Return the element of a VRT that marks a tile's cells as present, but for its own mask."""
    if band.has_mask:
        return _vrt_source("SimpleSource", source, f"mask,{band.gdal_index}", tile)
    # GDAL's own mask would also hide the nodata code, which the user may wish to keep.
    element = _vrt_source("ComplexSource", source, f"mask,{band.gdal_index}", tile)
    # So every cell is scaled to 255, which means present.
    SubElement(element, "ScaleOffset").text = "255"
    SubElement(element, "ScaleRatio").text = "0"
    return element


def _gdal_path(path: str) -> str:
    """Spell a URL as GDAL itself must be given it. rasterio does that only for what it opens."""
    scheme, _, rest = path.partition("://")
    if scheme in ("http", "https", "ftp"):
        return f"/vsicurl/{path}"
    if scheme in ("s3", "gs", "az", "oss"):
        return f"/vsi{scheme}/{rest}"
    return rest if scheme == "file" else path
