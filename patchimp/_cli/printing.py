"""A ranking as text for a terminal."""

import pandas as pd
import xarray as xr

from patchimp._report.layouts import checked
from patchimp._report.points import at_points


def ranking_text(result: xr.Dataset, table: pd.DataFrame, top: int | None) -> str:
    """``top`` counts the rows of each target, family and group."""
    method = result.attrs["method"].partition(", ranked by")[0]
    pooled = " of the pooled predictions" * (table.attrs["combine"] == "pooled")
    lines = [f"{method[0].upper()}{method[1:]}, ranked by {table.attrs['metric']}{pooled}"]
    counts = at_points(checked(result))[["n_points", "n_alone", "n_in_sample", "route"]]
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
    blocks = table.groupby(table.index.names[:-1]) if table.index.nlevels > 1 else table
    shown = blocks.head(top or len(table)).dropna(axis=1, how="all")
    lines += ["", shown.reset_index().to_string(index=False, float_format="{:.4g}".format)]
    if len(shown) < len(table):
        lines.append(f"and {len(table) - len(shown):,} more, which `patchimp show` lists")
    return "\n".join([*lines, ""])


def map_table(maps: xr.Dataset) -> pd.DataFrame:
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
