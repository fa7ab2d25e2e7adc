"""Turn a job file into a map, and write it as GeoTIFFs."""

from pathlib import Path
from typing import Any

import click

import patchimp as pi
from patchimp._api.estimate import estimate_map
from patchimp._cli.job_file import MapFile, read_job
from patchimp._cli.running import call_of, resolved, scheduler_of, show_estimate
from patchimp._folders.folder import Folder
from patchimp._folders.location import Location
from patchimp._maps.geotiff import LAYERS, check_free, on_disk, write_geotiffs


def map_job(path: Path, dry_run: bool, overwrite: bool, progress: Any, **cluster: Any) -> None:
    job, folder = read_job(path, MapFile), path.absolute().parent
    overwrite, out = overwrite or job.overwrite, resolved(job.out, folder)
    geotiffs = _geotiff_folder(job, folder, overwrite)
    call = _call(job, folder)
    if dry_run:
        show_estimate(estimate_map, call, **cluster)
        return
    with scheduler_of(**cluster):
        maps = pi.map_attribution(**call, out=out, overwrite=overwrite, progress=progress)
    files = write_geotiffs(maps, geotiffs, overwrite)
    click.echo("\n  ".join(["The map is in", out, *map(str, files)]))


def _call(job: MapFile, folder: Path) -> dict[str, Any]:
    def paths(given: Any) -> Any:
        if isinstance(given, dict):
            return {name: paths(own) for name, own in given.items()}
        return resolved(given, folder) if isinstance(given, str) else list(map(paths, given))

    call = call_of(job, folder) | {"rasters": paths(job.rasters)}
    call.pop("geotiffs", None)
    return {"store": call.pop("data"), **call}


def _geotiff_folder(job: MapFile, folder: Path, overwrite: bool) -> Path:
    """Checked before any work. Files of a finished map are compared with it when it is written."""
    out = Location(resolved(job.out, folder))
    beside = Path(out.path).parent if out.is_local else folder
    default = str(beside / f"{Path(out.path).stem}_geotiffs")
    geotiffs = on_disk(resolved(job.geotiffs or default, folder))
    if out.is_local and geotiffs.is_relative_to(out.path):
        raise pi.PatchimpError("`geotiffs` lies within `out`, which holds only the map. Move it.")
    if not overwrite and not Folder(out, "result").record().get("finished"):
        check_free([file for name in LAYERS for file in sorted(geotiffs.glob(f"{name}*.tif"))])
    return geotiffs
