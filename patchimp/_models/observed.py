"""What is predicted: the targets' values, their kind and classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_series, default_targets, table_columns
from patchimp._core.errors import PatchimpError, listing
from patchimp._core.rows import check_same_order, table_index
from patchimp._metrics.metric import Kind
from patchimp._metrics.scale import Scale
from patchimp._points.targets import resolve_targets, stored_target

MOST_CLASSES = 1000


def target_columns(store: xr.Dataset, target: Any) -> dict[str, pd.Series]:
    """The values of each target, from names, from values, or from the store's default."""
    target = default_targets(store) if target is None else target
    check_same_order(table_index(store), target, "target")
    keys = table_columns(store)
    if isinstance(target, str) and target in keys:
        keys = {target: keys[target]}
    columns = {name: as_series(store.variables[key]) for name, key in keys.items()}
    if isinstance(target, list) and not target:
        return {}
    names = resolve_targets(columns, store.sizes["point"], target)
    return {name: _typed(stored_target(store, name, columns[name])) for name in names}


def _typed(values: pd.Series) -> pd.Series:
    """Booleans and numbers with gaps often arrive as Python objects."""
    return values.convert_dtypes() if values.dtype == object else values


def has_target(columns: Mapping[str, pd.Series], size: int) -> np.ndarray:
    """The rows that have any of the targets; all of them if there are none."""
    known = [values.notna().to_numpy() for values in columns.values()]
    return np.any(known, axis=0) if known else np.ones(size, bool)


@dataclass(frozen=True)
class Targets:
    names: list[str]
    kind: Kind
    classes: list[list[Any]]  # for each target; empty if it is continuous
    observed: np.ndarray  # (point of the store, target): values or class numbers
    weights: np.ndarray  # (point of the store,)

    @classmethod
    def of(
        cls,
        columns: Mapping[str, pd.Series],
        scored: np.ndarray,
        weights: np.ndarray,
        model_classes: Sequence[Sequence[Any] | None],
        scales: Sequence[Scale],
    ) -> "Targets":
        logits = any(scale.of_classes for scale in scales)
        classes = [_classes(*column, scored, model_classes, logits) for column in columns.items()]
        classes = _completed(classes, [values.nunique() < 2 for values in columns.values()])
        kinds = {_kind(own) for own in classes}
        if len(kinds) > 1 or (len(classes) > 1 and "multiclass" in kinds):
            raise PatchimpError(
                f"The targets {listing(columns)} cannot share a run, which takes several "
                "quantities, several two-class targets, or one of more classes. Run them apart."
            )
        observed = np.column_stack(list(map(_numbers, columns.values(), classes)))
        return cls(list(columns), kinds.pop(), classes, observed, weights)

    def varies(self, rows: np.ndarray) -> np.ndarray:
        """Whether each target has several values in these rows, as skill needs."""
        observed = self.observed[rows[self.weights[rows] > 0]]
        low, high = (end.reduce(observed, initial=np.nan) for end in (np.fmin, np.fmax))
        return low < high

    def check_scorable(self, model: str, rows: np.ndarray, scale: Scale, varied: bool) -> None:
        """Refuse rows on which some metric has no value. Only skill needs a ``varied`` target."""
        if (self.kind == "continuous") == scale.of_classes and scale.name is not None:
            raise PatchimpError(
                f"Model {model!r} has transform={scale.name!r}, but {listing(self.names)} holds "
                "classes. Make it return their probabilities, and drop `transform`; or pass "
                "'logits' or 'scores' if that is what it returns."
            )
        if not self.weights[rows].any():
            raise PatchimpError(
                f"`weights` is 0 in every row that model {model!r} is scored on. Give some of "
                "them a weight, or leave this model out."
            )
        observed = self.observed[rows]
        transformed = scale.forward(observed) if self.kind == "continuous" else observed
        for number, name in enumerate(self.names):
            known = ~np.isnan(observed[:, number])
            if (unfit := known & ~np.isfinite(transformed[:, number])).any():
                raise PatchimpError(
                    f"Target {name!r} holds {listing(observed[unfit, number], 3)}, which is not "
                    f"finite under model {model!r} (transform={scale.name!r}). Correct those "
                    "values, leave their rows out, or use another transform."
                )
        if varied and not self.varies(rows).any():
            raise PatchimpError(f"{self.why_unscored(model, rows)}. Score rows that differ.")

    def why_unscored(self, model: str, rows: np.ndarray) -> str:
        what = "value" if self.kind == "continuous" else "class"
        constant = np.compress(~self.varies(rows), self.names)
        return (
            f"The rows that model {model!r} is scored on hold at most one {what} of "
            f"{listing(constant)}, so skill cannot be measured"
        )


def _completed(classes: list[list[Any]], are_constant: Sequence[bool]) -> list[list[Any]]:
    """A constant target, such as a species that was never found, is of the others' kind."""
    usual = [own for own, constant in zip(classes, are_constant, strict=True) if not constant]

    def completed(own: list[Any]) -> list[Any]:
        if usual and not any(usual) and set(own) <= {0, 1}:
            return []
        pairs = (pair for pair in [*usual, [0, 1]] if len(pair) == 2 and set(own) <= set(pair))
        return next(pairs, own) if own or any(usual) else own

    pairs = zip(classes, are_constant, strict=True)
    return [completed(own) if constant and len(own) < 2 else own for own, constant in pairs]


def _kind(classes: Sequence[Any]) -> Kind:
    return "continuous" if not classes else "multiclass" if len(classes) > 2 else "binary"


def _classes(
    name: str,
    values: pd.Series,
    scored: np.ndarray,
    model_classes: Sequence[Sequence[Any] | None],
    logits: bool,
) -> list[Any]:
    declared = [label for own in model_classes if own is not None for label in own]
    if pd.api.types.is_numeric_dtype(values) and not declared and not logits:
        numbers = values.to_numpy(float, na_value=np.nan)
        if not ((numbers == 0) | (numbers == 1) | np.isnan(numbers)).all():
            return []
    met = values.iloc[scored].dropna().unique().tolist()
    if all(own is not None and len(own) > 1 for own in model_classes):
        if strangers := [label for label in met if label not in declared]:
            raise PatchimpError(
                f"Target {name!r} holds {listing(strangers)}, but the model's classes are "
                f"{listing(dict.fromkeys(declared))}. Name its columns in the target's own labels "
                "with Model(classes=...), or leave out the rows of classes that it never saw."
            )
    else:
        met = values.dropna().unique().tolist()
    labels = list(dict.fromkeys(np.array([*met, *declared], object).tolist()))
    if len(labels) > MOST_CLASSES:
        raise PatchimpError(
            f"Target {name!r} would have {len(labels):,} classes, such as {listing(labels, 3)}; "
            f"the limit is {MOST_CLASSES:,}. If it is a quantity, convert it to numbers."
        )
    if len({isinstance(label, str) for label in labels}) > 1:
        raise PatchimpError(
            f"The classes of {name!r} mix text and numbers: {listing(labels)}. Write them in one "
            "way, in the target and in Model(classes=...)."
        )
    return sorted(label.item() if isinstance(label, np.generic) else label for label in labels)


def _numbers(values: pd.Series, classes: Sequence[Any]) -> np.ndarray:
    if not classes:
        return values.to_numpy(float, na_value=np.nan)
    codes, labels = pd.factorize(values)
    number = {label: index for index, label in enumerate(classes)}
    return np.array([*(number.get(label, np.nan) for label in labels), np.nan])[codes]
