"""What has to be known of the data before a run: empty channels, one-hot sets, training means.

The first few scored rows settle most questions. The store is read only for those that are left.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, listing, warn
from patchimp._core.lazy import read_here
from patchimp._core.rows import select_rows
from patchimp._models import Model
from patchimp._models.feed import Feed
from patchimp._models.parts import Part, channel_moments, read_parts, stored_values
from patchimp._models.runner import Sample
from patchimp._swaps import one_hot_candidates, one_hot_sets

_SAMPLE_ROWS = 32


def samples(store: xr.Dataset, arrays: dict[str, Any], rows: Sequence[np.ndarray]) -> list[Sample]:
    """The first of each list of rows, which lie in few chunks, read in one pass."""
    firsts = [own[:_SAMPLE_ROWS] for own in rows]
    wanted = np.unique(np.concatenate(firsts))
    values = dict(zip(arrays, read_here(*(a[wanted] for a in arrays.values())), strict=True))
    labels = store.variables["point"].values
    slots = [np.searchsorted(wanted, own) for own in firsts]
    return [
        Sample({name: array[at] for name, array in values.items()}, labels[own])
        for own, at in zip(firsts, slots, strict=True)
    ]


def check_not_empty(store: xr.Dataset, feed: Feed, sample: Sample, rows: np.ndarray) -> None:
    for part in feed.parts:
        seen = part.select(sample.sources[part.source])
        if part.is_column:
            is_empty = (
                pd.isna(seen).all() and pd.isna(stored_values(store, part.source)[rows]).all()
            )
            empty = part.channels if is_empty else []
        elif (suspect := _all_missing(seen)).any():
            part = _only(part, suspect)
            (missing,) = read_here(
                _all_missing(part.select(stored_values(store, part.source))[rows])
            )
            empty = list(np.array(part.channels)[missing])
        else:
            continue
        if empty:
            raise PatchimpError(
                f"{listing(empty)} is missing in every scored row, so its importance would be a "
                "false 0. Check that its raster covers these points, or leave it out of the model."
            )


def _all_missing(cells: Any) -> Any:
    return np.isnan(cells).all(axis=(0, *range(2, cells.ndim)))


def _only(part: Part, keep: np.ndarray) -> Part:
    assert part.positions is not None
    feature_of = {c: f for (c, f), kept in zip(part.feature_of.items(), keep, strict=True) if kept}
    return replace(part, feature_of=feature_of, positions=part.positions[keep])


def joined_features(
    store: xr.Dataset, feeds: Sequence[Feed], sample: Sample, rows: np.ndarray
) -> dict[str, str]:
    """The feature of each channel that a model receives, with ready-made one-hot sets joined."""
    feature_of = {channel: own for feed in feeds for channel, own in feed.feature_of.items()}
    candidates = set(one_hot_candidates([c for c, own in feature_of.items() if c == own]))
    parts = [part for feed in feeds for part in feed.parts if part.is_numeric]
    parts = [part for part in parts if candidates.intersection(part.channels)]
    for channels, cells in _binary_in_sample(store, parts, candidates, sample, rows):
        axes = (0, *range(2, cells.ndim))
        ones = (cells == 1).astype(np.float32)
        is_binary, together = read_here(_is_binary(cells), np.tensordot(ones, ones, (axes, axes)))
        binary = list(np.array(channels)[is_binary])
        for prefix, members in one_hot_sets(binary, together[is_binary][:, is_binary] > 0).items():
            name = f"{prefix}_*" if prefix in feature_of.values() else str(prefix)
            feature_of |= dict.fromkeys(map(str, members), name)
            warn(
                f"The 0/1 channels {listing(members)} are never 1 together, so they are joined as "
                f"the one-hot feature {name!r}."
            )
    return feature_of


def _is_binary(cells: Any) -> Any:
    return ((cells == 0) | (cells == 1) | np.isnan(cells)).all(axis=(0, *range(2, cells.ndim)))


def _binary_in_sample(
    store: xr.Dataset, parts: Sequence[Part], candidates: set[str], sample: Sample, rows: np.ndarray
) -> list[tuple[list[str], Any]]:
    """For each array, and for the columns as one, the channels that may be 0/1 and their cells."""
    found: list[tuple[list[str], Any]] = []
    columns = {}
    for source in dict.fromkeys(part.source for part in parts):
        own = [part for part in parts if part.source == source]
        values, seen = stored_values(store, source), sample.sources[source]
        if own[0].is_column:
            bare = replace(own[0], mean=None, std=None, fill=None)
            if _is_binary(bare.scaled(seen, None)).all():
                columns[bare.channels[0]] = bare.scaled(values[rows], np.float32)
            continue
        may_be = _is_binary(seen)
        position = {
            channel: index
            for part in own
            for channel, index in zip(part.channels, part.positions, strict=True)  # type: ignore[arg-type]
            if channel in candidates and may_be[index]
        }
        if len(position) > 1:
            found.append((list(position), values[:, list(position.values())][rows]))
    return [*found, (list(columns), np.hstack(list(columns.values())))] if columns else found


def with_means(store: xr.Dataset, name: str, model: Model, feed: Feed, swapped: set[str]) -> Feed:
    """The feed with the training mean of each channel that a mean fill replaces."""
    means: list[np.ndarray | None] = []
    for part in feed.parts:
        wanted = np.array([channel in swapped for channel in part.channels])
        values = np.full(len(wanted), np.nan) if part.fill is None else part.fill.copy()
        if wanted.any() and not part.is_numeric:
            raise PatchimpError(
                f"fill='mean' has no value for {part.name!r}, which holds text or categories. "
                "Leave it out with `features`, or use fill='permute'."
            )
        if (lacking := wanted & np.isnan(values)).any():
            if model.train is None:
                raise PatchimpError(
                    f"fill='mean' needs the training means of model {name!r}. Give it "
                    "Inputs(...).fit(store, train), Inputs(fill=...) or Model(train=...)."
                )
            centre = (part if part.is_column else _only(part, lacking)).centre()
            train = np.flatnonzero(select_rows(store, model.train, "train"))
            values[lacking] = channel_moments(centre, *read_parts(store, [centre], train))["mean"]
        means.append(np.nan_to_num(values) if wanted.any() else None)
    return replace(feed, means=means)
