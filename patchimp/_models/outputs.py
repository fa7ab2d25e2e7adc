"""Read whatever a model returns as one (row, output) array."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing
from patchimp._metrics.class_outputs import are_probabilities
from patchimp._metrics.metric import TargetKind
from patchimp._metrics.scale import Scale
from patchimp._models.adapters.base import Label, RawOutput
from patchimp._models.picking import Picker, as_array, as_row_matrix, is_list_of_heads

_IMPOSSIBLE_LOGIT = -1e4
_SUM_TOLERANCE = 0.01  # of a row's class probabilities, which may have been rounded


@dataclass(frozen=True)
class Outputs:
    """Reads a model's raw output as a column for each target, or for each of over two classes.

    A target of two classes gets the probability or logit of the second. A *head* is one of several
    arrays that a model returns together.
    """

    model_name: str  # for messages
    scale: Scale
    picker: Picker | None
    model_classes: Sequence[Label] | None  # the labels of the model's columns, if not the run's
    # These are the run's, which depend on what all its models say of themselves.
    kind: TargetKind = "continuous"
    targets: Sequence[str] = ()
    classes: Sequence[Sequence[Label]] = ((),)  # for each target

    @property
    def returns_logits(self) -> bool:
        """Whether the model returns logits."""
        return self.scale.name == "logits"

    @property
    def width(self) -> int:
        """The number of outputs."""
        return len(self.classes[0] if self.kind == "multiclass" else self.targets)

    @property
    def user_function(self) -> Callable[[RawOutput], RawOutput] | None:
        """The user's own function of the raw output, which need not be linear."""
        if self.picker is not None and callable(self.picker.output):
            return self.picker.output
        return None

    @property
    def has_linear_outputs(self) -> bool:
        """Whether the outputs are linear in what the model returns, but for a constant."""
        return self.user_function is None

    @property
    def are_log_odds_of_returned(self) -> bool:
        """Whether it turns probabilities that the model returns into logits, and does no more."""
        return False

    def __call__(self, raw: RawOutput, row_count: int) -> np.ndarray:
        """Read what the model returned for so many rows as a new (row, output) array.

        A head is one of several arrays that a model returns together.
        """
        heads = self._head_matrices(self._picked(raw, row_count), row_count)
        if self.kind == "binary" and len(heads) == len(self.targets):
            return self._second_class_of_each(heads)

        matrix = heads[0] if len(heads) == 1 else np.hstack(heads)
        if self.kind == "multiclass":
            return self._in_class_order(matrix, self.classes[0])
        if self.kind == "binary" and len(self.targets) == 1:
            return self._second_class_of_each([matrix])
        if matrix.shape[1] != len(self.targets):
            raise self._error(
                f"returned {matrix.shape[1]} values a row for the {len(self.targets)} target(s) "
                f"{listing(self.targets)}. Name a target for each output, or pick those to score "
                "with Model(output=...); or, if they are class probabilities, "
                "pass Model(classes=...)"
            )
        if self.kind == "binary":
            return self._second_class_of_each([column[:, None] for column in matrix.T])
        return matrix

    def names_in(self, raw: RawOutput, row_count: int) -> list[str]:
        """Name the returned heads, or else number a row's values, where no target names them."""
        picked = self._picked(raw, row_count)
        if isinstance(picked, Mapping | pd.DataFrame):
            return [str(name) for name in picked]
        width = sum(head.shape[1] for head in self._head_matrices(picked, row_count))
        return [f"output {number}" for number in range(width)] if width > 1 else ["prediction"]

    def _picked(self, raw: RawOutput, row_count: int) -> RawOutput:
        """Return what ``Model(output=...)`` picks from the raw output for so many rows."""
        return raw if self.picker is None else self.picker(raw, row_count)

    def _head_matrices(self, raw: RawOutput, row_count: int) -> list[np.ndarray]:
        """Return each array that the model returned, and that is scored, as (row, column)."""
        return [self._as_matrix(head, row_count) for head in self._heads(raw, row_count)]

    def _heads(self, raw: RawOutput, row_count: int) -> list[RawOutput]:
        """Split a raw output into the arrays that are to be scored, in order."""
        if isinstance(raw, pd.DataFrame) and set(self.targets) <= set(raw.columns):
            return [raw[target] for target in self.targets]
        if isinstance(raw, pd.DataFrame) and self._are_class_names(list(raw.columns)):
            return [raw[self._column_classes(self.classes[0])]]
        if isinstance(raw, Mapping):
            return self._named_heads(raw, row_count)
        return list(raw) if is_list_of_heads(raw, row_count) else [raw]

    def _are_class_names(self, column_names: Sequence[object]) -> bool:
        """Tell whether columns are named for the classes. Numbers may be mere positions."""
        if len(self.targets) != 1 or not all(isinstance(name, str) for name in column_names):
            return False
        return set(column_names) == set(self._column_classes(self.classes[0]))

    def _named_heads(self, heads: Mapping[object, RawOutput], row_count: int) -> list[RawOutput]:
        """Order a dict's arrays by the targets or classes that they are named for, in any case."""
        head_of = {str(name).casefold(): head for name, head in heads.items()}

        def all_have_heads(names: Sequence[Label]) -> bool:
            """Tell whether the model returned an array under each of these names."""
            return len(names) > 0 and all(str(name).casefold() in head_of for name in names)

        if all_have_heads(self.targets):
            return [head_of[target.casefold()] for target in self.targets]
        if all_have_heads(self.classes[0]):
            column_classes = self._column_classes(self.classes[0])
            return [head_of[str(label).casefold()] for label in column_classes]
        user_listed_them = self.picker is not None and isinstance(self.picker.output, tuple)
        if user_listed_them:
            return list(heads.values())
        if len(heads) == 1:
            (only_head,) = heads.values()
            return self._heads(only_head, row_count)
        raise self._error(
            f"returned the heads {listing(heads)}, but the targets are {listing(self.targets)}. "
            "Give heads and targets the same names, or list the head for each target in "
            "Model(output=...)"
        )

    def _as_matrix(self, head: RawOutput, row_count: int) -> np.ndarray:
        """Return one of the arrays that the model returned as a new (row, column) float array."""
        try:
            array = as_array(head)
        except ValueError as error:
            raise self._error(
                "returned parts of unequal shapes. Pick one with Model(output=...)"
            ) from error
        if array.dtype.kind not in "biuf":
            raise self._error(
                f"returned {array.dtype} values such as {listing(array.flat[:1])}. It must "
                "return numbers: for classes, their probabilities rather than their labels. A "
                "function in Model(output=...) can make them"
            )
        matrix = as_row_matrix(array, row_count)
        if matrix is None:
            raise self._error(
                f"returned shape {array.shape} for {row_count} rows; expected ({row_count},) or "
                f"({row_count}, outputs). For a map, pass Model(output='centre'). Reduce any other "
                "axis, such as posterior draws, with a function as `output`"
            )
        # This copies, as some models write each batch's predictions into the same buffer.
        return matrix.astype(np.promote_types(matrix.dtype, np.float32))

    def _column_classes(self, classes: Sequence[Label]) -> list[Label]:
        """Return the class of each of the model's columns, for a target that has these classes."""
        return list(self.model_classes or classes)

    def _second_class_of_each(self, matrices: Sequence[np.ndarray]) -> np.ndarray:
        """Turn a (row, 1 or 2) matrix for each two-class target into (row, target)."""
        return np.column_stack(list(map(self._second_class, matrices, self.classes)))

    def _second_class(self, matrix: np.ndarray, classes: Sequence[Label]) -> np.ndarray:
        """Return the (row,) probability, logit or score of the second of a target's two classes.

        ``matrix`` has a column for each of the model's classes, or only for its last. A scale that
        is ``of_classes`` holds logits or scores, which are negated to give the other class's.
        """
        column_classes = self._column_classes(classes)
        if matrix.shape[1] not in (1, 2):
            raise self._wrong_width(matrix, column_classes)
        last_is_second_class = column_classes[-1] == classes[1]
        if matrix.shape[1] == 1:
            for_last_class = matrix[:, 0]
            if last_is_second_class:
                return for_last_class
            return -for_last_class if self.scale.of_classes else 1 - for_last_class

        for_first_class, for_second_class = matrix.T if last_is_second_class else matrix.T[::-1]
        if self.scale.name == "scores":
            return for_second_class - for_first_class
        self._check_class_columns(matrix)
        return for_second_class - for_first_class if self.returns_logits else for_second_class

    def _in_class_order(self, matrix: np.ndarray, classes: Sequence[Label]) -> np.ndarray:
        """Rearrange the model's columns as (row, class), in the order of the run's ``classes``."""
        column_classes = self._column_classes(classes)
        if matrix.shape[1] == 1 and len(column_classes) == 2 and not self.returns_logits:
            matrix = np.hstack([1 - matrix, matrix])
        if matrix.shape[1] != len(column_classes):
            raise self._wrong_width(matrix, column_classes)
        self._check_class_columns(matrix)
        if column_classes == list(classes):
            return matrix
        # A fold may have lacked a rare class, which its model then never predicts.
        absent_class_value = _IMPOSSIBLE_LOGIT if self.returns_logits else 0
        by_class = np.full((len(matrix), len(classes)), absent_class_value, matrix.dtype)
        class_numbers = [list(classes).index(label) for label in column_classes]
        by_class[:, class_numbers] = matrix
        return by_class

    def _check_class_columns(self, matrix: np.ndarray) -> None:
        """Refuse (row, class) probabilities that do not sum to 1, and logits that do."""
        if self.returns_logits:
            if are_probabilities(matrix):
                raise self._error(
                    "has transform='logits', but returned probabilities that sum to 1. Drop "
                    "`transform`"
                )
            return
        # Adding two columns is much faster than summing along so short an axis.
        sums = matrix[:, 0] + matrix[:, 1] if matrix.shape[1] == 2 else matrix.sum(axis=1)
        wrong_sums = sums[np.abs(sums - 1) > _SUM_TOLERANCE]
        if wrong_sums.size:
            raise self._error(
                f"returned class probabilities that sum to {wrong_sums[0]:.3g} in "
                f"{len(wrong_sums)} of {len(sums)} rows, not to 1. If they are votes, percentages "
                "or each class's own probability, divide them by their sum. Only if a softmax "
                "makes them its probabilities, pass Model(transform='logits')"
            )

    def _wrong_width(self, matrix: np.ndarray, column_classes: Sequence[Label]) -> PatchimpError:
        """Return the error for a (row, column) matrix that has not one column for each class."""
        return self._error(
            f"returned {matrix.shape[1]} values a row, but the target has the "
            f"{len(column_classes)} classes {listing(column_classes)}. "
            "Return a probability for each, and name them with "
            "Model(classes=...); or pick some with Model(output=...); or, if the target is a "
            "quantity, convert it to numbers"
        )

    def _error(self, problem: str) -> PatchimpError:
        return PatchimpError(f"Model {self.model_name!r} {problem}.")
