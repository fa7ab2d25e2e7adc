"""Turn a job file into a map, and write its GeoTIFFs and its table."""

from pathlib import Path
from typing import Any, TypeAlias

import click

import patchimp as pi
from patchimp._cli.job_file import MapFile, read_job
from patchimp._cli.running import call_of, resolved, scheduler_of, show_estimate
from patchimp._folders.folder import Folder
from patchimp._folders.location import Location
from patchimp._maps.change import is_date
from patchimp._maps.geotiff import LAYERS, check_free, on_disk, write_geotiffs
from patchimp._rasters.zones import open_zones
from patchimp._report.files import write_csv

_Paths: TypeAlias = "str | list[_Paths] | dict[str, _Paths]"
_KEYS_OF_OUTPUTS = ("geotiffs", "zones")
_KEYS_OF_PATHS = ("rasters", "mask")


def map_job(
    path: Path, dry_run: bool, overwrite: bool, progress: bool | None, **scheduler_options: Any
) -> None:
    """Run a map's job file, or only estimate it. ``scheduler_options`` say where to run it."""
    job, job_folder = read_job(path, MapFile), path.absolute().parent
    overwrite, out = overwrite or job.overwrite, resolved(job.out, job_folder)
    geotiff_folder, table_path = _checked_outputs(job, job_folder, overwrite)
    zones_path = None if job.zones is None else resolved(job.zones, job_folder)
    if zones_path is not None:
        open_zones(zones_path)  # so that a bad file is refused before the work, and not after it
    arguments = _map_arguments(job, job_folder)
    if dry_run:
        show_estimate(arguments, **scheduler_options)
        return
    with scheduler_of(**scheduler_options):
        store = arguments.pop("data")
        maps = pi.map_attribution(
            store=store, **arguments, out=out, overwrite=overwrite, progress=progress
        )
    written_paths = write_geotiffs(maps, geotiff_folder, overwrite)
    if zones_path is not None:
        write_csv(pi.summary(maps, by=zones_path), table_path)
        written_paths.append(table_path)
    click.echo("\n  ".join(["The map is in", out, *map(str, written_paths)]))


def _map_arguments(job: MapFile, job_folder: Path) -> dict[str, Any]:
    """Turn a job file in this folder into the arguments that say what to map."""
    arguments = {
        key: value for key, value in call_of(job, job_folder).items() if key not in _KEYS_OF_OUTPUTS
    }
    for key in arguments.keys() & _KEYS_OF_PATHS:
        arguments[key] = _all_resolved(arguments[key], job_folder)
    # For a map of change, `before` is the earlier rasters, or else an earlier date.
    if job.before is not None and not is_date(job.before, job.time):
        arguments["before"] = _all_resolved(job.before, job_folder)
    return arguments


def _all_resolved(paths: _Paths, job_folder: Path) -> _Paths:
    """Resolve every path in nested lists and mappings against the job file's folder."""
    if isinstance(paths, dict):
        return {name: _all_resolved(entry, job_folder) for name, entry in paths.items()}
    if isinstance(paths, list):
        return [_all_resolved(entry, job_folder) for entry in paths]
    return resolved(paths, job_folder)


def _checked_outputs(job: MapFile, job_folder: Path, overwrite: bool) -> tuple[Path, Path]:
    """Return the folder for the GeoTIFFs and the table's file, if nothing there would be lost.

    If ``out`` holds a finished map, the files that are there were written from it, and may be
    written again.
    """
    out = Location(resolved(job.out, job_folder))
    parent_of_out = Path(out.path).parent if out.is_local else job_folder
    stem = Path(out.path).stem
    geotiff_folder = on_disk(
        resolved(job.geotiffs or str(parent_of_out / f"{stem}_geotiffs"), job_folder)
    )
    if out.is_local and geotiff_folder.is_relative_to(out.path):
        raise pi.PatchimpError("`geotiffs` lies within `out`, which holds only the map. Move it.")
    table_path = parent_of_out / f"{stem}_zones.csv"
    if not overwrite and not Folder(out, "result").record().get("finished"):
        check_free(
            [file for name in LAYERS for file in sorted(geotiff_folder.glob(f"{name}*.tif"))]
        )
        if job.zones is not None:
            check_free([table_path])
    return geotiff_folder, table_path
