"""Time extraction to zarr against two usual ways, and measure a raster larger than memory.

python -m benchmarks.extraction [many_rasters] [large_raster] [--scale 0.1]
"""

import subprocess
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import rasterio
import rioxarray
import xarray as xr
from rasterio.windows import Window
from scipy.ndimage import gaussian_filter

import patchimp as pi
from benchmarks.timing import CORES, in_a_folder, print_header, print_row, run_cases, timed

WINDOW, CELL, WEST, NORTH, TILE = 15, 30.0, 300_000.0, 6_500_000.0, 256
POINTS = 4000
MEASURED = "import sys; from benchmarks.extraction import measure; measure(sys.argv[1])"


def create(path, side, **options):
    transform = rasterio.Affine(CELL, 0, WEST, 0, -CELL, NORTH)
    layout = {"tiled": True, "blockxsize": TILE, "blockysize": TILE, "nodata": -9999, **options}
    return rasterio.open(
        path, "w", "GTiff", side, side, 1, "EPSG:32632", transform, "float32", **layout
    )


def points_at(rows, cols):
    return pd.DataFrame({"x": WEST + CELL * (cols + 0.5), "y": NORTH - CELL * (rows + 0.5)})


def with_isel(path, points):
    with rioxarray.open_rasterio(path, mask_and_scale=True, lock=False) as raster:
        rows, cols = rasterio.transform.rowcol(raster.rio.transform(), points.x, points.y)
        steps = np.arange(WINDOW) - WINDOW // 2
        y = xr.DataArray(np.add.outer(rows, steps), dims=("point", "row"))
        x = xr.DataArray(np.add.outer(cols, steps), dims=("point", "col"))
        return raster.isel(band=0, y=y, x=x).values


def windows_about(raster, points):
    rows, cols = rasterio.transform.rowcol(raster.transform, points.x, points.y)
    corners = zip(np.subtract(cols, WINDOW // 2), np.subtract(rows, WINDOW // 2), strict=True)
    return [Window(*corner, WINDOW, WINDOW) for corner in corners]


def with_masked_windows(path, points):
    """The usual loop, which honours every kind of mask."""
    with rasterio.open(path) as raster:
        windows = windows_about(raster, points)
        return np.stack([raster.read(1, window=at, masked=True).filled(np.nan) for at in windows])


def with_bare_windows(path, points):
    """The leanest loop: it knows that these files have a nodata code and no other mask."""
    with rasterio.open(path) as raster:
        cells = np.stack([raster.read(1, window=at) for at in windows_about(raster, points)])
        return np.where(cells == raster.nodata, np.nan, cells)


def run_peer(read, paths, points, out, threads):
    """Read every raster the peer's way, and write the store as patchimp does."""
    patches = np.empty((len(points), len(paths), WINDOW, WINDOW), np.float32)

    def fill(channel):
        patches[:, channel] = read(paths[channel], points)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, range(len(paths))))
    names = [path.stem for path in paths]
    pi.save_store(pi.from_arrays(patches, channels=names, points=points, x="x", y="y"), out)


def best_threads(read, paths, points, folder):
    """One thread or all cores, whichever serves the peer better on a few rasters."""

    def seconds(threads):
        out = Path(tempfile.mkdtemp(dir=folder))
        return timed(lambda: run_peer(read, paths[: 2 * CORES], points, out, threads))[0]

    seconds(1)
    return min({1, CORES}, key=seconds)


@in_a_folder
def many_rasters(folder, scale):
    count, size, side = round(173 * scale), round(POINTS * scale), 1000
    rng = np.random.default_rng(0)
    field = gaussian_filter(rng.normal(size=(side, side)), 3).astype(np.float32)
    paths = [folder / f"layer{number:03d}.tif" for number in range(count)]
    for number, path in enumerate(paths):
        with create(path, side) as raster:
            raster.write(np.roll(field, 37 * number, axis=number % 2) * (1 + number), 1)
    points = points_at(*rng.integers(WINDOW, side - WINDOW, (2, size)))
    peers = {
        "rioxarray isel": with_isel,
        "rasterio window per point, masked": with_masked_windows,
        "rasterio window per point, unmasked": with_bare_windows,
    }
    threads = {name: best_threads(read, paths, points, folder) for name, read in peers.items()}

    def quickest(write):
        """Of three runs, as the cost of fresh memory for the file cache varies widely."""
        runs = []
        for _ in range(3):
            with tempfile.TemporaryDirectory(dir=folder) as out:
                runs.append(timed(partial(write, out=out))[0])
                checksum = zlib.crc32(pi.open_store(out)["patches"].values)
        return min(runs), checksum

    ours, checksum = quickest(partial(pi.extract, paths, points, window=WINDOW, progress=False))
    patches = pi.extract(paths, points, window=WINDOW, progress=False)
    writing, _ = quickest(lambda out: pi.save_store(patches, out))
    print(f"\n{count} uncompressed rasters of {side} x {side}, {size} points, to zarr")
    print_header("reader", "threads", "seconds", "patchimp is faster by")
    print_row("patchimp", CORES, f"{ours:.2f}", "")
    print_row("the write alone", CORES, f"{writing:.2f}", "")
    for name, read in peers.items():
        seconds, theirs = quickest(partial(run_peer, read, paths, points, threads=threads[name]))
        assert theirs == checksum, name
        print_row(name, threads[name], f"{seconds:.2f}", f"{seconds / ours:.1f}x")


@in_a_folder
def large_raster(folder, scale):
    """Clustered points on one raster that is far larger than the memory allowed."""
    side, size, clusters = round(40_000 * scale), round(POINTS * scale), 40
    rng = np.random.default_rng(1)
    path = folder / "large.tif"
    band = np.tile(rng.integers(0, 99, (TILE, 1)).astype(np.float32), (1, side))
    with create(path, side, compress="zstd", zstd_level=1, bigtiff="yes") as raster:
        for top in range(0, side, TILE):
            raster.write(band[: side - top], 1, window=Window(0, top, side, min(TILE, side - top)))
    centres = rng.uniform(0, side, (2, clusters)).repeat(size // clusters, axis=1)
    cells = np.clip(rng.normal(centres, 150), WINDOW, side - WINDOW - 1).astype(int)
    points_at(*cells).to_csv(folder / "clustered.csv", index=False)
    reach = (-(WINDOW // 2), WINDOW // 2)
    needed = {((r + a) // TILE, (c + b) // TILE) for r, c in cells.T for a in reach for b in reach}

    command = [sys.executable, "-c", MEASURED, str(folder)]
    seconds, tiles, peak = subprocess.check_output(command, text=True).split()
    print(f"\nOne tiled raster of {side} x {side}, {cells.shape[1]} points in {clusters} clusters")
    print_header("tiles", "needed", "read", "seconds", "peak memory, MB")
    print_row((-(-side // TILE)) ** 2, len(needed), tiles, seconds, peak)


def measure(folder):
    """Extract from the large raster in this fresh process, noting each tile that is asked for."""
    from patchimp._rasters.files import FileSource

    folder = Path(folder)
    tiles, read = set(), FileSource._read

    def noting(self, dataset, rows, cols):
        down, across = (range(s.start // TILE, (s.stop - 1) // TILE + 1) for s in (rows, cols))
        tiles.update((row, col) for row in down for col in across)
        return read(self, dataset, rows, cols)

    FileSource._read = noting
    arguments = folder / "large.tif", folder / "clustered.csv"
    seconds, _ = timed(lambda: pi.extract(*arguments, window=WINDOW, out=folder / "large.zarr"))
    print(f"{seconds:.2f}", len(tiles), round(peak_memory() / 1e6))


def peak_memory():
    """Bytes. Linux's `ru_maxrss` would include the parent's peak."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss)


if __name__ == "__main__":
    run_cases(__doc__, [many_rasters, large_raster])
