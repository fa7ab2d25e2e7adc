"""A ranking as text for a terminal."""

import pandas as pd
import xarray as xr


def ranking_text(
    result: xr.Dataset, table: pd.DataFrame, metric: str | None, top: int | None
) -> str:
    method = result.attrs["method"].partition(", ranked by")[0]
    lines = [f"{method.capitalize()[0]}{method[1:]}, ranked by {metric or result.ranked_by}"]
    for name in result["model"].values:
        model = result[["n_points", "n_alone", "n_in_sample", "route"]].sel(model=name)
        facts = [f"{int(model.n_points):,} points", f"{model.route.item()} route"]
        if model.n_alone > 0:
            facts.append(f"{int(model.n_alone):,} alone")
        if model.n_in_sample > 0:
            facts.append(f"{int(model.n_in_sample):,} IN-SAMPLE")
        lines.append(f"  {name}: {', '.join(facts)}")
    shown = table.head(top or len(table)).dropna(axis=1, how="all")
    lines += ["", shown.reset_index().to_string(index=False, float_format="{:.4g}".format)]
    if len(shown) < len(table):
        lines.append(f"and {len(table) - len(shown):,} more, which `patchimp show` lists")
    return "\n".join([*lines, ""])
