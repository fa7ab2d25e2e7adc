"""Sum up each layer of a store's patches from its channels' tallies, and say what looks wrong."""

from collections import defaultdict

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import channel_features
from patchimp._core.errors import joined
from patchimp._core.nodata import stray_codes
from patchimp._store.channel_counts import Tally, tallies_of

# In a rounded quantity, more than this share of the changes between neighbouring cells are by 1.
_GRADUAL_SHARE = 0.8
# So few classes may well change gradually too, as zones of height do.
_MOST_GRADUAL_CLASSES = 5


def layer_table(store: xr.Dataset, array: str) -> pd.DataFrame:
    """Return a table of figures, with a row for each layer of the store's patches ``array``.

    They come from each channel's tally, which sums up its missing cells and values.
    """
    channel_tallies = tallies_of(store.variables[array])
    layer_of_channel = channel_features(store, array)
    tallies_by_layer: dict[str, dict[str, Tally]] = defaultdict(dict)
    for channel, tally in zip(layer_of_channel, channel_tallies, strict=True):
        tallies_by_layer[layer_of_channel[channel]][channel] = tally
    original_by_duplicate = _originals_of_duplicates(tallies_by_layer)
    rows = [
        {
            "array": array,
            **_layer_figures(layer, tally_by_channel),
            "duplicate_of": original_by_duplicate.get(layer, ""),
        }
        for layer, tally_by_channel in tallies_by_layer.items()
    ]
    return pd.DataFrame(rows, index=pd.Index(list(tallies_by_layer), name="layer"))


def layer_lines(array: str, patches: xr.Variable, table: pd.DataFrame) -> list[str]:
    """Return the report's lines on the patches called ``array``, from their `layer_table`."""
    _, channel_count, height, width = patches.shape
    heading = f"{array}: {len(table)} layers, {channel_count} channels, {height} x {width} cells"
    if "cell_size" in patches.attrs:
        heading += " of {:.6g} x {:.6g}".format(*patches.attrs["cell_size"])
    layer_labels = []
    layers_by_finding = defaultdict(list)
    for layer, layer_row in table.iterrows():
        classes = f" ({layer_row['channels']} classes)" if layer_row["categorical"] else ""
        layer_labels.append(f"{layer}{classes}")
        for finding, detail in _findings(layer_row).items():
            layers_by_finding[finding].append(f"{layer} ({detail})" if detail else str(layer))
    return [
        heading,
        f"  Layers: {joined(layer_labels)}",
        f"  Windows with missing cells: {_gaps_text(table)}",
        *(f"  {finding}: {', '.join(layers)}" for finding, layers in layers_by_finding.items()),
    ]


def _layer_figures(layer: str, tallies: dict[str, Tally]) -> dict[str, object]:
    """Return one layer's row of the table, from each channel's counts by the channel's name.

    A tally's ``codes`` are the channel's distinct values, if those are whole and few.
    """
    # A quantity has one channel under the layer's name, and classes have a channel each.
    is_categorical = list(tallies) != [layer]
    first_tally = next(iter(tallies.values()))
    is_empty = first_tally.low is None
    is_quantity = not is_categorical and not is_empty
    return {
        "channels": len(tallies),
        "categorical": is_categorical,
        "incomplete_windows": max(tally.incomplete for tally in tallies.values()),
        "missing_centres": max(tally.missing_centres for tally in tallies.values()),
        "min": first_tally.low if is_quantity else np.nan,
        "max": first_tally.high if is_quantity else np.nan,
        "empty": is_empty,
        "constant": _is_constant(list(tallies.values())),
        "looks_categorical": is_quantity and _looks_categorical(first_tally),
        "whole_values": len(first_tally.codes or ()) if is_quantity else 0,
    }


def _is_constant(tallies: list[Tally]) -> bool:
    """Tell from its channels' tallies whether a layer has values, and only one in each channel."""
    return tallies[0].low is not None and all(tally.low == tally.high for tally in tallies)


def _originals_of_duplicates(tallies_by_layer: dict[str, dict[str, Tally]]) -> dict[str, str]:
    """Map each layer that is the same as an earlier one at every point to the earliest such.

    Each layer comes with the tallies of its channels, by their names. A tally's ``digest`` is a
    hash of the channel's values, or 0 if there is none.
    """
    first_with_signature: dict[tuple[str, ...], str] = {}
    originals = {}
    for layer, tallies_by_channel in tallies_by_layer.items():
        tallies = list(tallies_by_channel.values())
        if _is_constant(tallies) or not any(tally.digest for tally in tallies):
            continue
        # The order of the channels is left out, so that renumbered classes are found too.
        signature = tuple(sorted(repr(tally) for tally in tallies))
        original = first_with_signature.setdefault(signature, layer)
        if original != layer:
            originals[layer] = original
    return originals


def _looks_categorical(tally: Tally) -> bool:
    """Tell whether a channel's few whole values are classes, and not a rounded quantity."""
    codes = tally.codes or []
    if len(codes) < 2 or codes == [0, 1]:  # That is already the channel that it would become.
        return False
    # Classes are numbered from about 1 or with wide gaps, and any two may be neighbours.
    # The tally counts the neighbouring cells that differ by just 1, and all that differ.
    is_gradual = tally.unit_changes > _GRADUAL_SHARE * tally.changes
    lowest, highest = codes[0], codes[-1]
    is_numbered_from_about_one = 0 <= lowest <= 2
    if is_numbered_from_about_one:
        return not is_gradual or len(codes) <= _MOST_GRADUAL_CLASSES
    has_wide_gaps = highest - lowest >= 2 * len(codes)
    return has_wide_gaps and not is_gradual


def _gaps_text(table: pd.DataFrame) -> str:
    """Say how many windows of each layer in a `layer_table` miss a cell, with the worst first.

    Layers with the same counts, as those with one mask have, share an entry.
    """
    layers_by_counts = defaultdict(list)
    for layer, layer_row in table[table["incomplete_windows"] > 0].iterrows():
        counts = layer_row["incomplete_windows"], layer_row["missing_centres"]
        layers_by_counts[counts].append(str(layer))
    entries = []
    for (window_count, centre_count), layers in sorted(layers_by_counts.items(), reverse=True):
        at_the_centre = f" ({centre_count:,} at the centre)" if centre_count else ""
        entries.append(f"{window_count:,}{at_the_centre} in {joined(layers)}")
    return "; ".join(entries) or "none"


def _findings(layer_row: pd.Series) -> dict[str, str]:
    """Map what looks wrong in a layer's row of the table to a detail of it, which may be empty."""
    findings = {}
    if layer_row["empty"]:
        findings["Missing everywhere"] = ""
    if layer_row["constant"]:
        value = "" if layer_row["categorical"] else f"{layer_row['min']:.6g}"
        findings["Constant, so of no use to a model"] = value
    if layer_row["looks_categorical"]:
        finding = "Few whole values, so perhaps categorical (if so, list in `categorical`)"
        findings[finding] = str(layer_row["whole_values"])
    if layer_row["duplicate_of"]:
        findings["The same as another layer at every point"] = f"as {layer_row['duplicate_of']}"
    extremes = sorted({layer_row["min"], layer_row["max"]})
    if codes := [f"{extreme:.10g}" for extreme in extremes if stray_codes([extreme])]:
        findings["Holds a usual nodata code that its file does not declare"] = ", ".join(codes)
    return findings
