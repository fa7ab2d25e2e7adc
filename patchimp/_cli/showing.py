"""Print a store, a ranking or a map, and write its table and its figure."""

from collections.abc import Callable
from typing import Any

import click
import pandas as pd
import xarray as xr

import patchimp as pi
from patchimp._engine.checkpoint.opening import holds_result
from patchimp._report.contents import method_words
from patchimp._report.files import save_figure, write_csv
from patchimp._report.kinds import checked, holds_maps, kind_of
from patchimp._report.kinds.maps.contents import only_output


def show_path(path: str, csv: Any, plot: Any, point: int | None, **options: Any) -> None:
    if holds_result(path):
        result = pi.open_result(path)
        show = _show_map if holds_maps(result) else show_result
        show(result, csv, plot, **options)
    elif options:
        raise click.UsageError(f"--{next(iter(options))} is for a result, and {path} is not one.")
    else:
        store = pi.open_store(path)
        description = pi.describe(store)
        click.echo(description)
        write_files(csv, description.layers, plot, lambda: pi.plot_patches(store, point))


def show_result(
    result: xr.Dataset, csv: Any = None, plot: Any = None, top: int | None = None, **options: Any
) -> None:
    table = pi.summary(result, **options)
    click.echo(ranking_text(result, table, top))
    write_files(csv, table, plot, lambda: pi.plot(result, top=top or 20, **options))


def _show_map(
    maps: xr.Dataset, csv: Any, plot: Any, target: Any = None, top: Any = None, **others: Any
) -> None:
    if others:
        option = next(iter(others))
        raise click.UsageError(f"--{option} is for a result at points, and this is a map.")
    table = _map_table(maps if target is None else only_output(maps, target))
    click.echo(f"A map of {maps.sizes['y']:,} x {maps.sizes['x']:,} cells\n")
    click.echo(_table_text(table, top))
    write_files(csv, table, plot, lambda: pi.plot_map(maps, target=target, top=top or 20))


def write_files(csv: Any, table: pd.DataFrame, plot: Any, draw: Callable[[], Any]) -> None:
    if plot is not None:
        save_figure(draw(), plot)
        click.echo(f"The figure is in {plot}")
    if csv is not None:
        write_csv(table, csv)
        click.echo(f"The table is in {csv}")


def ranking_text(result: xr.Dataset, table: pd.DataFrame, top: int | None) -> str:
    method = method_words(result)
    pooled = " of the pooled predictions" * (table.attrs["combine"] == "pooled")
    lines = [f"{method[0].upper()}{method[1:]}, ranked by {table.attrs['metric']}{pooled}"]
    counts = kind_of(result).at_points(checked(result))[
        ["n_points", "n_alone", "n_in_sample", "route"]
    ]
    for name in counts["model"].values:
        model = counts.sel(model=name)
        facts = [f"{int(model.n_points):,} points", f"{model.route.item()} route"]
        if model.n_alone > 0:
            facts.append(f"{int(model.n_alone):,} alone")
        if model.n_in_sample > 0:
            facts.append(f"{int(model.n_in_sample):,} IN-SAMPLE")
        lines.append(f"  {name}: {', '.join(facts)}")
    if "clusters" in table.attrs:
        lines.append(f"Intervals: {table.attrs['clusters']}")
    return "\n".join([*lines, "", _table_text(table, top), ""])


def _table_text(table: pd.DataFrame, top: int | None) -> str:
    """``top`` counts the rows of each target, family and group."""
    blocks = table.groupby(table.index.names[:-1]) if table.index.nlevels > 1 else table
    shown = blocks.head(top or len(table)).dropna(axis=1, how="all")
    text = shown.reset_index().to_string(index=False, float_format="{:.4g}".format)
    more = len(table) - len(shown)
    return f"{text}\nand {more:,} more, which `patchimp show` lists" if more else text


def _map_table(maps: xr.Dataset) -> pd.DataFrame:
    """Each feature's mean absolute attribution, and the share of the cells that it dominates."""
    numbers = xr.DataArray(range(maps.sizes["feature"]), dims="feature")
    cells, dominant = ("y", "x"), maps["dominant"]
    columns = {
        "mean_absolute": abs(maps["attribution"]).mean(cells),
        "dominant_share": (dominant == numbers).sum(cells) / dominant.count(cells),
    }
    table = xr.Dataset(columns).to_dataframe()[list(columns)]
    outputs = list(map(str, table.index.names[:-1]))
    return table.sort_values([*outputs, "mean_absolute"], ascending=[*map(bool, outputs), False])
