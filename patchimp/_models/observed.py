"""What is predicted: the targets' values, their kind and classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from patchimp._core.columns import as_series, default_targets, table_columns
from patchimp._core.errors import PatchimpError, listing
from patchimp._core.rows import check_same_order, table_index
from patchimp._metrics.metric import TargetKind
from patchimp._metrics.scale import Scale
from patchimp._models.adapters.base import Label
from patchimp._points.targets import resolve_targets, stored_target

MOST_CLASSES = 1000


def target_columns(store: xr.Dataset, target: object) -> dict[str, pd.Series]:
    """Return the values of each target by its name, for every point of the store.

    ``target`` is the user's argument: names, values, or None for the store's default.
    """
    if target is None:
        target = default_targets(store)
    check_same_order(table_index(store), target, "target")
    if isinstance(target, list) and not target:
        return {}
    key_of_column = table_columns(store)
    if isinstance(target, str) and target in key_of_column:
        key_of_column = {target: key_of_column[target]}  # no other column need be read
    columns = {name: as_series(store.variables[key]) for name, key in key_of_column.items()}
    target_names = resolve_targets(columns, store.sizes["point"], target)
    return {
        name: _with_proper_dtype(stored_target(store, name, columns[name])) for name in target_names
    }


def _with_proper_dtype(column: pd.Series) -> pd.Series:
    """Convert Python objects, as which booleans and numbers with gaps often arrive."""
    return column.convert_dtypes() if column.dtype == object else column


def has_target(columns: Mapping[str, pd.Series], size: int) -> np.ndarray:
    """Mark which of ``size`` rows have any of the targets; all of them if there is no target."""
    if not columns:
        return np.ones(size, bool)
    return np.any([column.notna().to_numpy() for column in columns.values()], axis=0)


@dataclass(frozen=True)
class Targets:
    """What a run's models are scored against. All its targets are of one kind."""

    names: list[str]
    kind: TargetKind
    classes: list[list[Label]]  # for each target, sorted; empty if it is continuous
    observed: np.ndarray  # (point of the store, target): values or class numbers; NaN if missing
    weights: np.ndarray  # (point of the store,)

    @classmethod
    def of(
        cls,
        columns: Mapping[str, pd.Series],
        scored_rows: np.ndarray,
        weights: np.ndarray,
        model_classes: Sequence[Sequence[Label] | None],
        scales: Sequence[Scale],
    ) -> "Targets":
        """Read the targets' columns, in the light of what each model says that it predicts.

        ``scored_rows`` holds the positions of those that any model is scored on. ``model_classes``
        has each model's labels, or None if it names none.

        ``weights`` has each point's weight, and ``scales`` the space in which each model predicts.
        """
        any_model_is_classifier = any(scale.of_classes for scale in scales) or any(
            labels is not None and len(labels) > 0 for labels in model_classes
        )
        classes = []  # for each target, its labels; none for a quantity
        for name, column in columns.items():
            if any_model_is_classifier or not _looks_like_a_quantity(column):
                classes.append(_classes_of_target(name, column, scored_rows, model_classes))
            else:
                classes.append([])
        are_constant = [column.nunique() < 2 for column in columns.values()]
        classes = _with_constant_targets_settled(classes, are_constant)

        kinds = {_kind(labels) for labels in classes}
        if len(kinds) > 1 or (len(classes) > 1 and "multiclass" in kinds):
            raise PatchimpError(
                f"The targets {listing(columns)} cannot share a run, which takes several "
                "quantities, several two-class targets, or one of more classes. Run them apart."
            )
        observed = np.column_stack(list(map(_as_numbers, columns.values(), classes)))
        return cls(list(columns), kinds.pop(), classes, observed, weights)

    def varies(self, rows: np.ndarray) -> np.ndarray:
        """Tell, for each target, whether it has several values at these positions in the store."""
        weighted_rows = rows[self.weights[rows] > 0]
        observed = self.observed[weighted_rows]  # (row, target)
        # Unlike nanmin and nanmax, these give NaN quietly for a target that no row has.
        lowest = np.fmin.reduce(observed, axis=0, initial=np.nan)
        highest = np.fmax.reduce(observed, axis=0, initial=np.nan)
        return lowest < highest

    def check_scorable(self, model: str, rows: np.ndarray, scale: Scale) -> None:
        """Refuse the rows at these positions if the model of this name cannot be scored there."""
        is_transform_of_a_quantity = scale.name is not None and not scale.of_classes
        if is_transform_of_a_quantity and self.kind != "continuous":
            raise PatchimpError(
                f"Model {model!r} has transform={scale.name!r}, but {listing(self.names)} holds "
                "classes. Make it return their probabilities, and drop `transform`; or pass "
                "'logits' or 'scores' if that is what it returns."
            )
        if scale.of_classes and self.kind == "continuous":
            raise PatchimpError(
                f"Model {model!r} has transform={scale.name!r}, which is for classes, but "
                f"{listing(self.names)} holds none. Name a target of classes, or drop `transform`."
            )
        if not self.weights[rows].any():
            raise PatchimpError(
                f"`weights` is 0 in every row that model {model!r} is scored on. Give some of "
                "them a weight, or leave this model out."
            )
        observed = self.observed[rows]  # (row, target)
        transformed = scale.forward(observed) if self.kind == "continuous" else observed
        is_unusable = ~np.isnan(observed) & ~np.isfinite(transformed)
        for number, name in enumerate(self.names):
            unusable_values = observed[is_unusable[:, number], number]
            if unusable_values.size:
                raise PatchimpError(
                    f"Target {name!r} holds {listing(unusable_values, 3)}, which is not finite "
                    f"under model {model!r} (transform={scale.name!r}). Correct those values, "
                    "leave their rows out, or use another transform."
                )

    def check_varied(self, model: str, rows: np.ndarray) -> None:
        """Refuse the rows at these positions if no target varies, as no skill can be measured."""
        if not self.varies(rows).any():
            raise PatchimpError(f"{self.why_unscored(model, rows)}. Score rows that differ.")

    def why_unscored(self, model: str, rows: np.ndarray) -> str:
        """Return a sentence, less its full stop, naming the targets constant at these positions."""
        noun = "value" if self.kind == "continuous" else "class"
        constant_targets = np.compress(~self.varies(rows), self.names)
        return (
            f"The rows that model {model!r} is scored on hold at most one {noun} of "
            f"{listing(constant_targets)}, so skill cannot be measured"
        )


def _kind(classes: Sequence[Label]) -> TargetKind:
    """Return the kind of a target that has these classes. A quantity has none."""
    if not classes:
        return "continuous"
    return "multiclass" if len(classes) > 2 else "binary"


def _looks_like_a_quantity(column: pd.Series) -> bool:
    """Tell whether a column holds numbers other than 0 and 1."""
    if not pd.api.types.is_numeric_dtype(column):
        return False
    numbers = column.to_numpy(float, na_value=np.nan)
    return not ((numbers == 0) | (numbers == 1) | np.isnan(numbers)).all()


def _classes_of_target(
    name: str,
    column: pd.Series,
    scored_rows: np.ndarray,
    model_classes: Sequence[Sequence[Label] | None],
) -> list[Label]:
    """Return the sorted labels of a target of classes: those it holds, and those the models name.

    If every model lists its classes, only the scored rows count, and may hold no other.

    ``model_classes`` has the classes that each model declares, or None.
    """
    declared: list[Label] = []
    for labels in model_classes:
        if labels is not None:
            declared.extend(labels)

    if all(labels is not None and len(labels) > 1 for labels in model_classes):
        observed_labels = column.iloc[scored_rows].dropna().unique().tolist()
        undeclared = [label for label in observed_labels if label not in declared]
        if undeclared:
            raise PatchimpError(
                f"Target {name!r} holds {listing(undeclared)}, but the model's classes are "
                f"{listing(dict.fromkeys(declared))}. Name its columns in the target's own labels "
                "with Model(classes=...), or leave out the rows of classes that it never saw."
            )
    else:
        observed_labels = column.dropna().unique().tolist()

    classes = list(dict.fromkeys([*observed_labels, *declared]))
    if len(classes) > MOST_CLASSES:
        raise PatchimpError(
            f"Target {name!r} would have {len(classes):,} classes, such as {listing(classes, 3)}; "
            f"the limit is {MOST_CLASSES:,}. If it is a quantity, convert it to numbers."
        )
    are_text = [isinstance(label, str) for label in classes]
    if any(are_text) and not all(are_text):
        raise PatchimpError(
            f"The classes of {name!r} mix text and numbers: {listing(classes)}. Write them in one "
            "way, in the target and in Model(classes=...)."
        )
    return sorted(label.item() if isinstance(label, np.generic) else label for label in classes)


def _with_constant_targets_settled(
    classes: Sequence[list[Label]], are_constant: Sequence[bool]
) -> list[list[Label]]:
    """Return each target's classes, where a constant target takes its kind from the others.

    A species that was never found, say, shows only one of its two classes.
    """
    classes_and_constancy = list(zip(classes, are_constant, strict=True))
    classes_of_varied = [
        target_classes for target_classes, is_constant in classes_and_constancy if not is_constant
    ]
    settled = []
    for target_classes, is_constant in classes_and_constancy:
        is_in_doubt = is_constant and len(target_classes) < 2
        settled.append(
            _classes_of_constant(target_classes, classes_of_varied)
            if is_in_doubt
            else target_classes
        )
    return settled


def _classes_of_constant(
    observed_classes: list[Label], classes_of_varied: Sequence[list[Label]]
) -> list[Label]:
    """Return the classes of a target that shows one label or none; empty if it is a quantity.

    ``classes_of_varied`` has the classes of each target that does vary, empty for a quantity.
    """
    others_have_classes = any(classes_of_varied)
    others_are_quantities = len(classes_of_varied) > 0 and not others_have_classes
    if others_are_quantities and set(observed_classes) <= {0, 1}:
        return []
    if not observed_classes and not others_have_classes:
        return []
    for candidate in [*classes_of_varied, [0, 1]]:
        if len(candidate) == 2 and set(observed_classes) <= set(candidate):
            return candidate
    return observed_classes


def _as_numbers(column: pd.Series, classes: Sequence[Label]) -> np.ndarray:
    """Return a target as floats: a quantity's values, or each label's position in ``classes``."""
    if not classes:
        return column.to_numpy(float, na_value=np.nan)
    number_of = {label: number for number, label in enumerate(classes)}
    codes, class_by_code = pd.factorize(column)
    number_by_code = [number_of.get(label, np.nan) for label in class_by_code]
    number_by_code.append(np.nan)  # a missing label has the code -1
    return np.array(number_by_code)[codes]
