"""Say of any cells how unlike the training points they are."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._core.budgets import BATCH_BYTES
from patchimp._engine.checkpoint.fingerprint import Fingerprint
from patchimp._inputs.pool import StoreArrays
from patchimp._maps.applicability.distances import Space, offsets_from_nearest
from patchimp._maps.applicability.ranges import Ranges
from patchimp._maps.applicability.traits import Describer

# The dtype of each (y, x) variable that is added to a map. A blank cell is NaN, or false.
VARIABLES: Mapping[str, type] = {
    "dissimilarity": np.float32,
    "applicable": bool,
    "most_dissimilar": np.float32,
    "n_out_of_range": np.float32,
}


@dataclass(frozen=True, eq=False)
class Assessor:
    """All that was learnt from the training points. Every worker gets a copy."""

    describer: Describer
    ranges: Ranges
    space: Space
    training_positions: np.ndarray  # (point, axis), of the training points or of a sample
    mean_distance: float  # between those points
    threshold: float
    features: Sequence[str]  # those that `most_dissimilar` numbers
    in_feature: np.ndarray  # (trait, feature): 1 where a trait is one of the feature's
    weights: Mapping[str, float]  # by layer
    folds_in_words: str
    fingerprint: Fingerprint

    def assess(self, values: StoreArrays, is_blank: np.ndarray) -> dict[str, np.ndarray]:
        """Return each of `VARIABLES`, shaped (cell,), for cells that hold what the models read.

        ``values`` are their arrays and columns by name. ``is_blank`` is (cell,).
        """
        variables: dict[str, np.ndarray] = {
            name: np.full(len(is_blank), False if dtype is bool else np.nan, dtype)
            for name, dtype in VARIABLES.items()
        }
        cell_bytes = self.training_positions.itemsize * len(self.describer.traits)
        for batch in even_slices(len(is_blank), BATCH_BYTES // cell_bytes):
            traits = self.describer.describe({name: array[batch] for name, array in values.items()})
            is_mapped = ~is_blank[batch]
            for name, assessed in self._assess_traits(traits[is_mapped]).items():
                variables[name][batch][is_mapped] = assessed
        return variables

    def _assess_traits(self, traits: np.ndarray) -> dict[str, np.ndarray]:
        """Return each of `VARIABLES`, shaped (cell,), from the cells' (cell, trait) traits.

        A layer is unmet if it has a class or a gap that no training point has. ``is_centre`` marks
        the traits that are values at the cell itself. ``in_feature`` is (trait, feature) and
        ``in_layer`` is (centre trait, layer), with 1 for a member.
        """
        is_centre = self.describer.is_centre
        novelty = self.ranges.novelty(traits[:, is_centre])
        has_unmet_layer = novelty.is_unmet.any(axis=1)

        offsets = offsets_from_nearest(self.space.positions(traits), self.training_positions)
        squared_offsets = np.square(offsets)  # (cell, axis)
        distances = np.sqrt(squared_offsets.sum(axis=1))
        dissimilarity = (distances / self.mean_distance).astype(np.float32)

        axis_in_feature = self.in_feature[self.space.trait_of_axis]
        blame_by_feature = squared_offsets @ axis_in_feature  # (cell, feature)
        # What makes a cell inapplicable at any distance outranks all that makes it distant.
        is_unmet_centre = novelty.is_unmet[has_unmet_layer] @ self.ranges.in_layer.T
        blame_by_feature[has_unmet_layer] = is_unmet_centre @ self.in_feature[is_centre] > 0
        return {
            "dissimilarity": dissimilarity,
            "applicable": (dissimilarity <= np.float32(self.threshold)) & ~has_unmet_layer,
            "most_dissimilar": np.where(
                blame_by_feature.any(axis=1), blame_by_feature.argmax(axis=1), np.nan
            ),
            "n_out_of_range": novelty.is_out_of_range.sum(axis=1),
        }

    def attributes(self) -> dict[str, object]:
        """Return what a map records of how its applicability was found."""
        return {
            "threshold": self.threshold,
            "training_points": len(self.training_positions),
            "applicability_features": json.dumps(list(self.features)),
            "applicability_weights": json.dumps(dict(self.weights)),
            "applicability_folds": self.folds_in_words,
        }
