"""The commands and their options."""

import gc
import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

import patchimp as pi

_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Python's own 700 makes imports a fifth slower.


class _Commands(click.Group):
    """Prints what a user can put right as a message, with no traceback."""

    def __call__(self, *arguments: Any, **options: Any) -> object:
        """Run as a program, which has its process to itself."""
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            return self.main(*arguments, **options)
        finally:
            gc.freeze()  # or Python would search all its objects again on the way out

    def invoke(self, ctx: click.Context) -> object:
        """Run the chosen command, and print its warnings and errors as plain messages."""
        os.environ.setdefault("MPLBACKEND", "Agg")
        usual_showwarning = warnings.showwarning

        def show_plainly(message: Warning | str, category: type[Warning], *place: Any) -> None:
            if issubclass(category, pi.PatchimpWarning):
                click.echo(f"Warning: {message}", err=True)
            else:
                usual_showwarning(message, category, *place)

        with warnings.catch_warnings():
            warnings.simplefilter("always", pi.PatchimpWarning)
            warnings.showwarning = show_plainly  # type: ignore[assignment]
            try:
                return super().invoke(ctx)
            except pi.PatchimpError as error:
                raise click.ClickException(str(error)) from error
            except KeyboardInterrupt:
                _exit_after_ctrl_c(ctx)


def _exit_after_ctrl_c(ctx: click.Context) -> NoReturn:
    """Say that the command was stopped, and exit without waiting for other threads."""
    can_resume = ctx.invoked_subcommand in ("run", "map")
    click.echo("\nStopped. Run it again to resume." if can_resume else "\nStopped.", err=True)
    other_threads = set(threading.enumerate()) - {threading.main_thread()}
    if any(not thread.daemon for thread in other_threads):
        os._exit(_INTERRUPTED)  # Python would wait for a model that hangs
    ctx.exit(_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="patchimp", message="patchimp %(version)s")
def main() -> None:
    """Which raster covariates does a fitted model rely on?"""


_progress = click.option(
    "--progress/--no-progress", default=None, help="Show a bar; by default in a terminal."
)


@main.command()
@click.argument("folder", default="patchimp-demo", type=click.Path(file_okay=False, path_type=Path))
def demo(folder: Path) -> None:
    """Draw a ranking, a beeswarm and a map of a synthetic landscape written to FOLDER."""
    from patchimp._cli.demo import run_demo
    from patchimp._cli.showing import ranking_text, write_files

    result, figure = run_demo(folder)
    table = pi.summary(result)
    click.echo(ranking_text(result, table, top=None))
    write_files(folder / "importance.csv", table, folder / "importance.png", lambda: figure)
    click.echo("The true drivers are wetness, ndvi and geology, in that order.")


def _nodata_codes(
    ctx: click.Context, option: click.Parameter, arguments: tuple[str, ...]
) -> str | list[float] | dict[str, list[float] | None] | None:
    """Turn each ``--nodata [LAYER=]CODES`` into the `nodata` of `extract`."""
    if not arguments:
        return "auto"
    codes_by_layer: dict[str, list[float] | None] = {}  # "" stands for all the layers
    for argument in arguments:
        layer, _, codes_text = argument.rpartition("=")
        if codes_text.lower() == "none":
            codes_by_layer[layer] = None
            continue
        try:
            codes = [float(code) for code in codes_text.split(",") if code]
        except ValueError as error:
            raise click.BadParameter(f"{codes_text!r} is neither numbers nor 'none'.") from error
        codes_by_layer[layer] = (codes_by_layer.get(layer) or []) + codes
    if "" not in codes_by_layer:
        return codes_by_layer
    if len(codes_by_layer) > 1:
        raise click.BadParameter("Give codes either for all layers or by name.")
    return codes_by_layer[""]


@main.command()
@click.argument("rasters", nargs=-1, required=True)
@click.argument("points")
@click.argument("out")
@click.option("--window", type=int, required=True, help="The side of a patch, in cells.")
@click.option("--target", multiple=True, help="The column that models predict; may be repeated.")
@click.option("--x", help="The column of eastings or longitudes, if its name is unusual.")
@click.option("--y", help="The column of northings or latitudes.")
@click.option("--crs", help="The points' CRS, such as EPSG:4326; by default the rasters'.")
@click.option("--categorical", multiple=True, help="Layers of classes: repeat it, or use commas.")
@click.option("--like", help="A layer or raster whose grid the others are warped onto.")
@click.option(
    "--nodata",
    multiple=True,
    callback=_nodata_codes,
    metavar="[LAYER=]CODES",
    help="Codes that mean missing, such as -9999 or soil=0,255; or 'none'. May be repeated.",
)
@click.option("--time", help="The column of dates or years that picks each dated layer's step.")
@click.option("--overwrite", is_flag=True, help="Replace a store at OUT.")
@_progress
def extract(
    rasters: tuple[str, ...], target: tuple[str, ...], categorical: tuple[str, ...], **options: Any
) -> None:
    """Cut a patch of each raster about each point, into the zarr store OUT.

    RASTERS is a folder, a glob or files. POINTS is a table or a vector file.
    """
    class_layers = [name.strip() for names in categorical for name in names.split(",")]
    store = pi.extract(
        _one_or_list(rasters),
        target=_one_or_list(target) if target else None,
        categorical=class_layers,
        **options,
    )
    click.echo(pi.describe(store))


def _one_or_list(arguments: tuple[str, ...]) -> str | list[str]:
    return arguments[0] if len(arguments) == 1 else list(arguments)


def _takes_a_job(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the argument and the options that `run` and `map` share."""
    option = click.option
    decorators = [
        click.argument("job", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
        option("--scheduler", metavar="ADDRESS", help="Run on this dask scheduler."),
        option("--scheduler-file", type=click.Path(exists=True), help="Or on the one named here."),
        option("--workers", type=click.IntRange(1), help="Or on this many local processes."),
        option("--dry-run", is_flag=True, help="Check the job, and print its size and time."),
        option("--overwrite", is_flag=True, help="Start afresh, replacing the job's output."),
        _progress,
    ]
    for decorator in reversed(decorators):  # so that the help lists them in the order above
        command = decorator(command)
    return command


def _check_one_cluster(options: dict[str, Any]) -> None:
    """Refuse a command that names more than one place to run."""
    if sum(options[name] is not None for name in ("scheduler", "scheduler_file", "workers")) > 1:
        raise click.UsageError("Give one of --scheduler, --scheduler-file and --workers.")


@main.command()
@_takes_a_job
def run(job: Path, **options: Any) -> None:
    """Run the TOML file JOB, on this machine unless told otherwise. Run it again to resume."""
    from patchimp._cli.running import run_job

    _check_one_cluster(options)
    run_job(job, **options)


@main.command("map")
@_takes_a_job
def map_(job: Path, **options: Any) -> None:
    """Map the prediction and what drives it, to zarr and GeoTIFFs. Run it again to resume."""
    from patchimp._cli.mapping import map_job

    _check_one_cluster(options)
    map_job(job, **options)


def _block_size_or_column(
    ctx: click.Context, option: click.Parameter, text: str | None
) -> float | str | None:
    """Read `--clusters` as a number if it is one, and otherwise leave it as text."""
    if text is None:
        return None
    try:
        return float(text)
    except ValueError:
        return text


@main.command()
@click.argument("path", metavar="STORE_OR_RESULT")
@click.option("--csv", type=click.Path(dir_okay=False), help="Write the table.")
@click.option("--plot", type=click.Path(dir_okay=False), help="Write a .png, .pdf or .svg figure.")
@click.option("--metric", help="Rank by this metric.")
@click.option("--target", help="Show this target of several.")
@click.option("--top", type=click.IntRange(min=1), help="Print and draw this many features.")
@click.option("--by", help="Rank within each value of this column; for a map, a file of zones.")
@click.option("--combine", type=click.Choice(["mean", "pooled"]), help="How models are combined.")
@click.option("--ci", type=float, help="Add intervals at this level, such as 0.95.")
@click.option(
    "--clusters",
    callback=_block_size_or_column,
    help="For them: auto, locations, a block size such as '20 km', or a column.",
)
@click.option("--point", type=int, help="For a store: the point whose patches --plot draws.")
def show(path: str, csv: str | None, plot: str | None, point: int | None, **options: Any) -> None:
    """Describe a store, or rank the features of a result or a map."""
    from patchimp._cli.showing import show_path

    given_options = {name: value for name, value in options.items() if value is not None}
    show_path(path, csv, plot, point, **given_options)
