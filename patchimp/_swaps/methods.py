"""The methods: frozen values that say what to swap and how to draw donors."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.errors import PatchimpError, unknown, whole_number
from patchimp._core.ground import metres
from patchimp._core.strata import Within, check_within
from patchimp._metrics import metric_names
from patchimp._swaps.features import Features
from patchimp._swaps.places import Footprint, Replacement, by_ring, by_window

MOST_DRAWS = 10_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Method:
    """What all methods share."""

    draws: int = 5
    within: Within = None
    metric: str | Callable[..., Any] | None = None
    seed: int = 42

    def __post_init__(self) -> None:
        self._set("draws", whole_number("draws", self.draws, most=MOST_DRAWS))
        self._set("seed", whole_number("seed", self.seed, least=0))
        check_within(self.within)
        if pd.api.types.is_list_like(self.within):
            self._set("within", _own_copy(self.within))
        if not (self.metric in (None, "auto", *metric_names()) or callable(self.metric)):
            raise unknown("metric", self.metric, [*metric_names(), "auto"])

    @property
    def fills_with_mean(self) -> bool:
        return getattr(self, "fill", None) == "mean"

    def replacements(self, features: Features, inputs: Sequence[Footprint]) -> list[Replacement]:
        """The rows of the result."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The arguments as plain values; an array stands as its hash."""
        arguments = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        return {"method": type(self).__name__.lower(), **arguments}

    def describe(self, ranked_by: str | None) -> str:
        """The method in one line."""
        words = [self._what() + self._where(), f"{self.draws} draw{'s' * (self.draws > 1)}"]
        return ", ".join([*words, f"ranked by {ranked_by}"] if ranked_by else words)

    def __str__(self) -> str:
        return self.describe(None if self.metric == "auto" else _plain(self.metric))

    def __eq__(self, other: object) -> bool:
        same_metric = isinstance(other, Method) and self.metric == other.metric
        return same_metric and self.settings() == other.settings()  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(str(self))

    def _what(self) -> str:
        raise NotImplementedError

    def _where(self) -> str:
        if self.within is None:
            return ""
        if isinstance(self.within, Real):
            return f" within blocks of {float(self.within):.12g}"
        if isinstance(self.within, str) and metres(self.within):
            return f" within blocks of {self.within}"
        return f" within {self.within if isinstance(self.within, str) else 'given labels'}"

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True, eq=False)
class Permutation(Method):
    """Each point takes one feature's whole patch from a donor point.

    Parameters
    ----------
    draws
        How many donors each point meets, one after another.
    within
        Where donors come from: anywhere (None), square blocks of this size (``"10 km"``, or a
        number in the units of ``x`` and ``y``), the classes of this column, or one label for each
        point of the store.
    fill
        ``"mean"`` sets the feature to its training mean instead, in a single draw.
    metric
        The metric that ranks the features: a name, ``"auto"``, or a scikit-learn scorer or
        metric function. All built-in metrics are kept whichever it is.
    seed
        Donors depend on it and on the scored rows, and on nothing else.
    donors
        The caller's own (draw, point) array of ``point`` labels.

    Examples
    --------
    >>> print(Permutation(draws=3, within=0.05, metric="ccc"))
    permutation within blocks of 0.05, 3 draws, ranked by ccc
    """

    fill: Literal["permute", "mean"] = "permute"
    donors: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fill not in ("permute", "mean"):
            raise unknown("fill", self.fill, ["permute", "mean"])
        if self.fill == "mean":
            self._set("draws", 1)
            for name in ("within", "donors"):
                if getattr(self, name) is not None:
                    raise PatchimpError(
                        f"fill='mean' uses no donors, so `{name}` has no meaning. Drop one of them."
                    )
        if self.donors is not None:
            self._take_donors()

    def _take_donors(self) -> None:
        if self.within is not None:
            raise PatchimpError("`donors` already says who donates. Drop it, or drop `within`.")
        array = np.asarray(self.donors)
        if array.ndim != 2 or array.dtype.kind not in "iu" or not array.size:
            raise PatchimpError(
                "`donors` must be a (draw, point) array of integer `point` labels, not "
                f"{array.dtype} shaped {array.shape}."
            )
        donors = _own_copy(self.donors)
        if isinstance(donors, xr.DataArray) and "point" in donors.dims:
            donors = donors.transpose(..., "point")
        self._set("donors", donors)
        self._set("draws", len(donors))

    def replacements(self, features: Features, inputs: Sequence[Footprint]) -> list[Replacement]:
        return [Replacement(name, frozenset(own), feature=name) for name, own in features.items()]

    def _what(self) -> str:
        if self.fill == "mean":
            return "mean fill"
        return "permutation" if self.donors is None else "permutation with given donors"


@dataclass(frozen=True, kw_only=True, eq=False)
class Context(Method):
    """Each point takes a place in the patch from its donor, to show how far the model looks.

    Parameters
    ----------
    by
        ``"ring"``: the centre cell, each ring of cells around it, and all but the centre.
        ``"window"``: each of the model's inputs whole.
    rings
        Named sets of rings to swap instead, such as ``{"near": [0, 1], "far": [2, 3]}``.
    per_feature
        Cross each feature with the centre and the rest, or with ``rings`` or the windows.
    draws, within, metric, seed
        As in :class:`Permutation`, and giving the same donors.

    Examples
    --------
    >>> print(Context(per_feature=True, within="region"))
    context by feature and ring within region, 5 draws
    """

    by: Literal["ring", "window"] = "ring"
    rings: Mapping[str, Sequence[int]] | None = None
    per_feature: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.by not in ("ring", "window"):
            raise unknown("value of `by`:", self.by, ["ring", "window"])
        if self.rings is None:
            return
        if self.by != "ring":
            raise PatchimpError("`rings` goes with by='ring'. Drop one of them.")
        if not isinstance(self.rings, Mapping) or not self.rings:
            raise PatchimpError(
                "`rings` must map names to ring numbers, such as {'near': [0, 1], 'far': [2, 3]}, "
                f"not {self.rings!r}."
            )
        self._set("rings", {str(name): _ring_list(name, own) for name, own in self.rings.items()})

    def replacements(self, features: Features, inputs: Sequence[Footprint]) -> list[Replacement]:
        if self.by == "ring":
            places = by_ring(inputs, self.rings, each_ring=not self.per_feature)
        else:
            places = by_window(inputs)
        if not self.per_feature:
            features = {"": tuple(channel for own in features.values() for channel in own)}
        rows = [
            replace(
                place,
                name=f"{feature}: {place.name}" if feature else place.name,
                channels=channels,
                feature=feature,
            )
            for feature, own in features.items()
            for place in places
            if (channels := place.channels.intersection(own))
        ]
        if not rows:
            raise PatchimpError("None of `features` has a patch. Name one that is a raster.")
        return rows

    def _what(self) -> str:
        return f"context by {'feature and ' * bool(self.per_feature)}{self.by}"


def _ring_list(name: str, rings: Any) -> tuple[int, ...]:
    listed = rings if pd.api.types.is_list_like(rings) else [rings]
    numbers = sorted({whole_number(f"A ring of {name!r}", ring, least=0) for ring in listed})
    if not numbers:
        raise PatchimpError(
            f"{name!r} in `rings` is empty. List one or more rings; 0 is the centre."
        )
    return tuple(numbers)


def _own_copy(values: Any) -> Any:
    """A copy, so that editing the caller's array cannot change a frozen method."""
    if isinstance(values, xr.DataArray | pd.Series):
        return values.copy()
    return pd.Series(values, copy=True) if np.ndim(values) == 1 else np.array(values)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: list(rings) for name, rings in value.items()}
    if callable(value):
        return getattr(value, "__name__", None) or type(value).__name__
    if np.ndim(value):
        hashes = pd.util.hash_pandas_object(pd.Series(np.ravel(value)), index=False)
        return f"array {hashlib.blake2b(hashes.to_numpy().tobytes(), digest_size=8).hexdigest()}"
    return value.item() if isinstance(value, np.generic) else value
