"""Print a store, a ranking or a map, and write its table and its figure."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import pandas as pd
import xarray as xr

import patchimp as pi
from patchimp._engine.checkpoint.opening import holds_result
from patchimp._report.contents import method_words
from patchimp._report.files import save_figure, write_csv
from patchimp._report.kinds import checked, holds_maps, kind_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def show_path(
    path: str, csv: str | None, plot: str | None, point: int | None, **options: Any
) -> None:
    """Print the store or result at a path, and write its table and its figure if asked to.

    ``csv`` and ``plot`` are the paths to write. ``point`` is the one whose patches are drawn for a
    store, and ``options`` are those of a result's table.
    """
    if holds_result(path):
        result = pi.open_result(path)
        show = show_map if holds_maps(result) else show_result
        show(result, csv, plot, **options)
    elif options:
        raise click.UsageError(f"--{next(iter(options))} is for a result, and {path} is not one.")
    else:
        store = pi.open_store(path)
        description = pi.describe(store)
        click.echo(description)
        write_files(csv, description.layers, plot, lambda: pi.plot_patches(store, point))


def show_result(
    result: xr.Dataset,
    csv: str | None = None,
    plot: str | None = None,
    top: int | None = None,
    **options: Any,
) -> None:
    """Print the ``top`` of a result's ranking, and write it to the paths ``csv`` and ``plot``.

    The ``options`` are those of `summary`.
    """
    table = pi.summary(result, **options)
    click.echo(ranking_text(result, table, top))
    write_files(csv, table, plot, lambda: pi.plot(result, top=top or "auto", **options))


def show_map(
    maps: xr.Dataset,
    csv: str | None = None,
    plot: str | None = None,
    top: int | None = None,
    target: str | None = None,
    by: str | None = None,
    **options_for_points: object,
) -> None:
    """Print the table of a map, for each zone of the file ``by`` if there is one.

    ``csv`` and ``plot`` are paths to write, and ``top`` is how many features to show.
    """
    if options_for_points:
        option = next(iter(options_for_points))
        raise click.UsageError(f"--{option} is for a result at points, and this is a map.")
    table = pi.summary(maps, target=target, by=by)
    click.echo(f"A map of {maps.sizes['y']:,} x {maps.sizes['x']:,} cells\n")
    click.echo(_table_text(table, top))
    write_files(csv, table, plot, lambda: pi.plot_map(maps, target=target, top=top or "auto"))


def write_files(
    csv: str | Path | None,
    table: pd.DataFrame,
    plot: str | Path | None,
    draw: "Callable[[], Axes | Figure]",
) -> None:
    """Write a table and a figure to those of the two paths that are given."""
    if plot is not None:
        save_figure(draw(), plot)
        click.echo(f"The figure is in {plot}")
    if csv is not None:
        write_csv(table, csv)
        click.echo(f"The table is in {csv}")


def ranking_text(result: xr.Dataset, table: pd.DataFrame, top: int | None) -> str:
    """Return a result's table under a heading that says how it was made."""
    method = method_words(result)
    heading = f"{method[0].upper()}{method[1:]}, ranked by {table.attrs['metric']}"
    if table.attrs["combine"] == "pooled":
        heading += " of the pooled predictions"
    lines = [heading, *_model_lines(kind_of(result).at_points(checked(result)))]
    if "clusters" in table.attrs:
        lines.append(f"Intervals: {table.attrs['clusters']}")
    return "\n".join([*lines, "", _table_text(table, top), ""])


def _model_lines(result: xr.Dataset) -> list[str]:
    """Describe, in a line for each model, its points and its route.

    A point is alone if it had no donor but itself, and in-sample if the model was trained on it.
    """
    lines = []
    for name in result["model"].values:
        model_result = result[["n_points", "n_alone", "n_in_sample", "route"]].sel(model=name)
        facts = [f"{int(model_result.n_points):,} points", f"{model_result.route.item()} route"]
        if model_result.n_alone > 0:
            facts.append(f"{int(model_result.n_alone):,} alone")
        if model_result.n_in_sample > 0:
            facts.append(f"{int(model_result.n_in_sample):,} IN-SAMPLE")
        lines.append(f"  {name}: {', '.join(facts)}")
    return lines


def _table_text(table: pd.DataFrame, top: int | None) -> str:
    """Lay a table out, with only the ``top`` features of each target, family and group."""
    *outer_levels, _ = table.index.names
    rankings = table.groupby(outer_levels) if outer_levels else table
    shown = rankings.head(top or len(table)).dropna(axis=1, how="all")
    text = shown.reset_index().to_string(index=False, float_format="{:.4g}".format)
    hidden_count = len(table) - len(shown)
    if hidden_count:
        return f"{text}\nand {hidden_count:,} more, which `patchimp show` lists"
    return text
