"""Where each feature is moved to: the edges of its bins, or its classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from patchimp._core.errors import PatchimpError, listing
from patchimp._inputs.centres import centre_values
from patchimp._inputs.parts import StoredValues, as_index
from patchimp._inputs.pool import StoreArrays
from patchimp._methods.effects.curve import bin_numbers
from patchimp._methods.study import Study

MOST_EDGES = 1000


@dataclass(frozen=True)
class ValueGrid:
    """The values that one feature is given."""

    channels: tuple[str, ...]
    edges: np.ndarray  # in the layer's units, or the numbers of its classes
    labels: Sequence[str] = ()  # of its classes, if it has any
    # For each channel, what it holds in each class.
    in_classes: Mapping[str, StoredValues] = field(default_factory=dict)

    def bin_ends(self, values: np.ndarray) -> np.ndarray:
        """Return the (2, point) lower and upper edge of each value's bin; NaN if it is missing."""
        bins = bin_numbers(self.edges, values)
        return np.where(np.isnan(values), np.nan, self.edges[[bins, bins + 1]])


class ValueGrids:
    """Each feature's grid, made from the points of all models so that their curves line up."""

    def __init__(self, study: Study, bins: int) -> None:
        """Find each feature's values at the points, and choose its edges or list its classes."""
        parts = [part for bound in study.models for part in bound.inputs.parts]
        # For each channel, its position in each array that holds it; None where it is a column.
        self._position_by_channel_and_array: dict[str, dict[str, int | None]] = {}
        for part in parts:
            for number, channel in enumerate(part.channels):
                position = None if part.positions is None else int(part.positions[number])
                self._position_by_channel_and_array.setdefault(channel, {})[part.source] = position

        # The values are (feature, point), at the points of the study.
        self.centre_values, class_names_by_feature = centre_values(
            study.store, parts, study.features, study.points
        )
        self.centre_values[np.isinf(self.centre_values)] = np.nan
        _check_single_layers(study, class_names_by_feature)
        weights = study.targets.weights[study.points]
        self.by_feature: list[ValueGrid] = []
        for (name, channels), values in zip(
            study.features.items(), self.centre_values, strict=True
        ):
            if name in class_names_by_feature:
                self.by_feature.append(
                    self._grid_of_classes(study, name, values, class_names_by_feature[name])
                )
            else:
                self.by_feature.append(_grid_of_numbers(channels, values, weights, bins))

    def _grid_of_classes(
        self, study: Study, name: str, class_numbers: np.ndarray, labels: list[str]
    ) -> ValueGrid:
        """Describe a feature of classes, with the value that each channel holds in each class.

        ``class_numbers`` are those of the study's points, and ``labels`` the classes' names.
        """
        if len(labels) > MOST_EDGES:
            raise PatchimpError(
                f"{name!r} has {len(labels):,} classes, and the limit is {MOST_EDGES:,}. If it is "
                "a quantity or a date, convert it to numbers; or choose other `features`."
            )
        channels = study.features[name]
        stored = study.arrays[next(iter(self._position_by_channel_and_array[channels[0]]))]
        in_classes: dict[str, StoredValues]
        if len(channels) > 1:  # one-hot flags, perhaps with a last class that has none
            in_classes = dict(zip(channels, np.eye(len(labels)), strict=False))
        elif stored.ndim > 1:  # a raster of codes
            in_classes = {channels[0]: np.array(labels, np.int64)}
        else:
            _, first_of_class = np.unique(class_numbers, return_index=True)  # NaN comes last
            in_classes = {channels[0]: stored[study.points[first_of_class[: len(labels)]]]}
        return ValueGrid(channels, np.arange(float(len(labels))), labels, in_classes)

    def shifted(
        self,
        rows: StoreArrays,
        points: np.ndarray,
        features: Sequence[int],
        new_centres: np.ndarray,
    ) -> StoreArrays:
        """Return copies of some rows, one set after another, with their centres at new values.

        ``points`` are the rows' positions among the study's, and ``new_centres`` is (copy, feature,
        row), where NaN changes nothing. A patch that has no centre to shift by is filled whole.
        ``rows`` holds the stored values by array. So does the result, as (copy * row, ...).
        """
        copied_rows = np.tile(np.arange(len(points)), len(new_centres))
        made_up_rows = {source: _editable(array, copied_rows) for source, array in rows.items()}
        # For each array, which of these features is at each position.
        feature_by_array_and_position: dict[str, dict[int, int]] = {}
        for number, feature in enumerate(features):
            (channel,) = self.by_feature[feature].channels
            for source, position in self._position_by_channel_and_array[channel].items():
                if position is None:
                    made_up_rows[source] = _in_dtype_of(
                        made_up_rows[source], new_centres[:, number].ravel()
                    )
                else:
                    feature_by_array_and_position.setdefault(source, {})[position] = number

        centres = self.centre_values[:, points][list(features)]  # (feature, row)
        for source, number_at_position in feature_by_array_and_position.items():
            cells = made_up_rows[source].reshape(
                len(new_centres), len(points), made_up_rows[source].shape[1], -1
            )
            places_in_features = list(number_at_position.values())
            _shift(
                cells,
                np.array(list(number_at_position)),
                centres[places_in_features].T,
                new_centres[:, places_in_features].mT,
            )
        return made_up_rows

    def in_classes(self, rows: StoreArrays, features: Sequence[int]) -> StoreArrays:
        """Return a row for each class of some features that have equally many.

        Every cell of those features is of that class. All else is from the first of ``rows``.
        """
        first_row = np.zeros(len(self.by_feature[features[0]].labels), np.intp)
        made_up_rows = {source: _editable(array, first_row) for source, array in rows.items()}
        for feature in features:
            for channel, by_class in self.by_feature[feature].in_classes.items():
                for source, position in self._position_by_channel_and_array[channel].items():
                    if position is not None:
                        classes_last = made_up_rows[source][:, position].T
                        classes_last[...] = by_class
                    elif pd.api.types.is_numeric_dtype(made_up_rows[source].dtype):
                        made_up_rows[source] = _in_dtype_of(made_up_rows[source], by_class)
                    else:
                        made_up_rows[source] = by_class
        return made_up_rows


def _check_single_layers(study: Study, classes: Mapping[str, list[str]]) -> None:
    """Refuse a group of layers, unless they are the flags of one feature's classes."""
    groups = [name for name, channels in study.features.items() if len(channels) > 1]
    groups = [name for name in groups if name not in classes]
    if groups:
        raise PatchimpError(
            f"An effect is drawn against a feature's value, but {listing(groups)} holds "
            "several layers, and so has no single value. Drop `groups`, or choose other "
            "`features`."
        )


def _grid_of_numbers(
    channels: tuple[str, ...], values: np.ndarray, weights: np.ndarray, bins: int
) -> ValueGrid:
    """Cut a layer's values into bins that hold equal shares of the points' weight.

    ``values`` and ``weights`` are the points', and ``bins`` is the most bins. A layer of 0 and 1
    becomes two classes.
    """
    is_known = ~np.isnan(values) & (weights > 0)
    distinct, distinct_number = np.unique(values[is_known], return_inverse=True)
    if np.array_equal(distinct, [0, 1]):  # a mask, whose cells a shift would take to -1 or 2
        return ValueGrid(channels, distinct, ["0", "1"], {channels[0]: distinct})
    if len(distinct) <= bins + 1:
        return ValueGrid(channels, distinct)
    # Each edge is a value that occurs, so whole numbers stay whole, and ties merge bins.
    weight_up_to = np.bincount(distinct_number, weights[is_known]).cumsum()
    weight_to_divide = weight_up_to[-1] - weights[is_known].min()
    lower_edges = distinct[
        np.searchsorted(weight_up_to, weight_to_divide * np.linspace(0, 1, bins + 1)[:-1])
    ]
    return ValueGrid(channels, np.union1d(lower_edges, distinct[-1]))


def _shift(
    cells: np.ndarray, channels: np.ndarray, centres: np.ndarray, new_centres: np.ndarray
) -> None:
    """Shift whole patches of (copy, row, channel, cell) values in place, to have new centres.

    ``centres`` are (row, channel) and ``new_centres`` (copy, row, channel), for just these
    channels. ``channels`` are positions in ``cells``.
    """
    index = as_index(channels)
    # In two steps, so that the centre lands on its new value to the last bit.
    cells[:, :, index] -= np.nan_to_num(centres)[..., None].astype(cells.dtype)
    cells[:, :, index] += np.nan_to_num(new_centres)[..., None].astype(cells.dtype)
    copy, row, channel = np.nonzero(np.isnan(centres) & ~np.isnan(new_centres))
    cells[copy, row, channels[channel]] = new_centres[copy, row, channel, None]


def _editable(stored: StoredValues, rows: np.ndarray) -> StoredValues:
    """Return a copy of some rows of a column, or of an array as floats that can be shifted."""
    taken = stored[rows]
    if taken.ndim == 1:
        return taken
    return np.ascontiguousarray(taken, np.promote_types(taken.dtype, np.float32))


def _in_dtype_of(column: StoredValues, numbers: np.ndarray) -> StoredValues:
    """Return numbers in a column's dtype, by which a pipeline may select it.

    Where a number is NaN, a NumPy column keeps its own value.
    """
    if isinstance(column, np.ndarray):
        return np.where(np.isnan(numbers), column, numbers).astype(column.dtype)
    return pd.array(numbers, column.dtype)
