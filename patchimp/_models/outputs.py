"""Read whatever a model returns as one (row, output) array."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics.class_outputs import are_probabilities
from patchimp._metrics.metric import Kind
from patchimp._metrics.scale import Scale
from patchimp._models.picking import Picker, as_array, is_list_of_heads

_IMPOSSIBLE_LOGIT = -1e4


@dataclass(frozen=True)
class Outputs:
    """Gives a column for each target or, with more than two classes, for each class.

    A target of two classes gets the probability or logit of the second.
    """

    model: str
    scale: Scale
    picker: Picker | None
    own_classes: Sequence[Any] | None  # the labels of the model's columns, if not the run's
    # The run's own, which depend on what all its models say of themselves.
    kind: Kind = "continuous"
    targets: Sequence[str] = ()
    classes: Sequence[Sequence[Any]] = ((),)  # for each target

    @property
    def logits(self) -> bool:
        return self.scale.name == "logits"

    @property
    def width(self) -> int:
        return len(self.classes[0] if self.kind == "multiclass" else self.targets)

    @property
    def function(self) -> Callable[[Any], Any] | None:
        """The user's own function of the raw output, which need not be linear."""
        return self.picker.output if self.picker and callable(self.picker.output) else None

    def __call__(self, raw: Any, rows: int) -> np.ndarray:
        heads = [self._matrix(head, rows) for head in self._heads(self._picked(raw, rows), rows)]
        if self.kind == "binary" and len(heads) == len(self.targets):
            return np.column_stack(list(map(self._second_class, heads, self.classes)))
        matrix = heads[0] if len(heads) == 1 else np.hstack(heads)
        if self.kind == "multiclass" or (self.kind == "binary" and len(self.targets) == 1):
            arrange = self._by_class if self.kind == "multiclass" else self._second_class
            return arrange(matrix, self.classes[0]).reshape(rows, -1)
        if matrix.shape[1] != len(self.targets):
            raise self._error(
                f"returned {matrix.shape[1]} values a row for the {len(self.targets)} target(s) "
                f"{listing(self.targets)}. Name a target for each output, or pick those to score "
                "with Model(output=...); or, if they are class probabilities, "
                "pass Model(classes=...)"
            )
        if self.kind == "binary":
            return np.column_stack(list(map(self._second_class, matrix.T[..., None], self.classes)))
        return matrix

    def names_in(self, raw: Any, rows: int) -> list[str]:
        """A name for each value that a model returns for a row, where no target names them."""
        raw = self._picked(raw, rows)
        if isinstance(raw, Mapping | pd.DataFrame):
            return [str(name) for name in raw]
        width = sum(self._matrix(head, rows).shape[1] for head in self._heads(raw, rows))
        return [f"output {number}" for number in range(width)] if width > 1 else ["prediction"]

    def _picked(self, raw: Any, rows: int) -> Any:
        return raw if self.picker is None else self.picker(raw, rows)

    def _heads(self, raw: Any, rows: int) -> list[Any]:
        if isinstance(raw, pd.DataFrame) and set(self.targets) <= set(raw.columns):
            return [raw[target] for target in self.targets]
        if isinstance(raw, Mapping):
            by_name = {str(name).casefold(): head for name, head in raw.items()}
            for names in (self.targets, self.classes[0]):
                if names and all(str(name).casefold() in by_name for name in names):
                    wanted = names if names is self.targets else self.own_classes or names
                    return [by_name[str(name).casefold()] for name in wanted]
            if self.picker and isinstance(self.picker.output, tuple):
                return list(raw.values())
            if len(raw) == 1:
                return self._heads(next(iter(raw.values())), rows)
            raise self._error(
                f"returned the heads {listing(raw)}, but the targets are {listing(self.targets)}. "
                "Give heads and targets the same names, or list the head for each target in "
                "Model(output=...)"
            )
        return list(raw) if is_list_of_heads(raw, rows) else [raw]

    def _matrix(self, head: Any, rows: int) -> np.ndarray:
        try:
            values = as_array(head)
        except ValueError as error:
            raise self._error(
                "returned parts of unequal shapes. Pick one with Model(output=...)"
            ) from error
        if values.dtype.kind not in "biuf":
            raise self._error(
                f"returned {values.dtype} values such as {listing(values.flat[:1])}. It must "
                "return numbers: for classes, their probabilities rather than their labels. A "
                "function in Model(output=...) can make them"
            )
        if rows == 1 and values.ndim < 2:  # squeeze() takes the rows' axis too
            values = values.reshape(1, -1)
        if values.shape[:1] != (rows,) or sum(size > 1 for size in values.shape[1:]) > 1:
            raise self._error(
                f"returned shape {values.shape} for {rows} rows; expected ({rows},) or ({rows}, "
                "outputs). For a map, pass Model(output='centre'). Reduce any other axis, such as "
                "posterior draws, with a function as `output`"
            )
        # A copy, as some models write each answer into the same buffer.
        return values.reshape(rows, -1).astype(np.promote_types(values.dtype, np.float32))

    def _second_class(self, matrix: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
        labels = list(self.own_classes or classes)
        if matrix.shape[1] not in (1, 2):
            raise self._wrong_width(matrix, labels)
        in_order = labels[-1] == classes[1]
        if matrix.shape[1] == 1:
            last = matrix[:, 0]
            return last if in_order else -last if self.scale.of_classes else 1 - last
        first, second = matrix.T if in_order else matrix.T[::-1]
        if self.scale.name == "scores":
            return second - first
        self._check_columns(matrix)
        return second - first if self.logits else second

    def _by_class(self, matrix: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
        labels = list(self.own_classes or classes)
        if matrix.shape[1] == 1 and len(labels) == 2 and not self.logits:
            matrix = np.hstack([1 - matrix, matrix])
        if matrix.shape[1] != len(labels):
            raise self._wrong_width(matrix, labels)
        self._check_columns(matrix)
        if labels == list(classes):
            return matrix
        unseen = _IMPOSSIBLE_LOGIT if self.logits else 0  # a fold may have lacked a rare class
        arranged = np.full((len(matrix), len(classes)), unseen, matrix.dtype)
        arranged[:, [list(classes).index(label) for label in labels]] = matrix
        return arranged

    def _check_columns(self, matrix: np.ndarray) -> None:
        if self.logits:
            if are_probabilities(matrix):
                raise self._error(
                    "has transform='logits', but returned probabilities that sum to 1. Drop "
                    "`transform`"
                )
            return
        sums = matrix[:, 0] + matrix[:, 1] if matrix.shape[1] == 2 else matrix.sum(axis=1)
        if (wrong := np.abs(sums - 1) > 0.01).any():
            raise self._error(
                f"returned class probabilities that sum to {sums[wrong][0]:.3g} in "
                f"{wrong.sum()} of {len(sums)} rows, not to 1. If they are votes, percentages or "
                "each class's own probability, divide them by their sum. Only if a softmax makes "
                "them its probabilities, pass Model(transform='logits')"
            )

    def _wrong_width(self, matrix: np.ndarray, labels: Sequence[Any]) -> PatchimpError:
        return self._error(
            f"returned {matrix.shape[1]} values a row, but the target has the {len(labels)} "
            f"classes {listing(labels)}. Return a probability for each, and name them with "
            "Model(classes=...); or pick some with Model(output=...); or, if the target is a "
            "quantity, convert it to numbers"
        )

    def _error(self, problem: str) -> PatchimpError:
        return PatchimpError(f"Model {self.model!r} {problem}.")
