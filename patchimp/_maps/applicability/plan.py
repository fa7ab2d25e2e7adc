"""Check what a map's call says about applicability, and later learn it from the training points."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from patchimp._core.arrays import digest, even_slices
from patchimp._core.budgets import PROCESS_BYTES, TASK_BYTES
from patchimp._core.errors import PatchimpError
from patchimp._core.streams import Stream, generator
from patchimp._inputs.parts import Part, read_parts
from patchimp._inputs.pool import Pool, StoreArrays, row_bytes
from patchimp._inputs.units import Features
from patchimp._maps.applicability.assessor import Assessor
from patchimp._maps.applicability.distances import (
    Space,
    held_out_distances,
    mean_distance,
    upper_whisker,
)
from patchimp._maps.applicability.ranges import Ranges
from patchimp._maps.applicability.training import TrainingSplits
from patchimp._maps.applicability.traits import Describer
from patchimp._maps.applicability.weights import (
    SWAPPED_PAIRS,
    Applicability,
    given_weights,
    measured_weights,
)
from patchimp._maps.tasks import ModelTasks
from patchimp._methods.study import Study

MOST_POINTS = 25_000  # that a cell is compared with; its time grows in step with them


@dataclass(frozen=True, eq=False)
class ApplicabilityPlan:
    """A checked request for applicability. Nothing has been read or predicted for it yet."""

    study: Study  # whose models read rows that hold just what the covers select
    describer: Describer
    splits: TrainingSplits
    channels_of_layer: Features
    features: Features  # those of the map, followed by those that it leaves out
    given_weights: np.ndarray | None  # (layer,)
    seed: int

    @property
    def setting(self) -> bool | dict[str, float]:
        """What was asked for, as plain values: True, or the weight that each layer was given."""
        if self.given_weights is None:
            return True
        return dict(zip(self.channels_of_layer, self.given_weights.tolist(), strict=True))

    def learn(self, tasks: ModelTasks, witness: Pool) -> Assessor:
        """Read the training points, weight the layers, and find the threshold of dissimilarity.

        ``witness`` is one row that the models are known to accept, and ``tasks`` runs the models.
        ``in_layer`` is (trait, layer), with 1 where a trait is the layer's.
        """
        rows = self._sampled_rows()  # positions in the store
        in_layer = self.describer.membership(list(self.channels_of_layer.values()))
        traits, ranges = self._read_training(rows, in_layer)
        weights = self.given_weights  # (layer,)
        if weights is None:
            weights = measured_weights(
                self._rows_to_swap(rows), witness, self.channels_of_layer, tasks
            )

        space = Space.of(traits, in_layer, weights)
        positions = space.positions(traits)  # (point, axis)
        typical_distance = mean_distance(positions) or 1.0  # which is 0 if all the points are alike
        folds, folds_in_words = self.splits.folds(self.study.store, rows)
        threshold = upper_whisker(held_out_distances(positions, folds) / typical_distance)
        # Measured weights are left out. They follow from the models, but rounding may move them.
        fold_labels = [
            self.study.labels[rows[side]]
            for fold in folds
            for side in (fold.held_out, fold.trained_on)
        ]
        fingerprint = {
            "digest/the training points or their folds": digest(fold_labels),
            "values/at the training points": digest([traits, ranges.lowest, ranges.highest]),
        }
        return Assessor(
            describer=self.describer,
            ranges=ranges,
            space=space,
            training_positions=positions,
            mean_distance=typical_distance,
            threshold=float(np.float32(threshold)),  # as exact as the map that it is compared with
            features=list(self.features),
            in_feature=self.describer.membership(list(self.features.values())),
            weights=dict(zip(self.channels_of_layer, weights.tolist(), strict=True)),
            folds_in_words=folds_in_words,
            fingerprint=fingerprint,
        )

    def _sampled_rows(self) -> np.ndarray:
        """Return the training rows in random order, up to the most that can be compared with."""
        rows = self.splits.rows
        by_label = rows[np.argsort(self.study.labels[rows])]  # so the store's order is no matter
        rows_in_budget = PROCESS_BYTES // (np.dtype(float).itemsize * len(self.describer.traits))
        shuffled = generator(self.seed, Stream.TRAINING_SAMPLE).permutation(by_label)
        return shuffled[: min(MOST_POINTS, rows_in_budget)]

    def _read_training(
        self, sampled_rows: np.ndarray, in_layer: np.ndarray
    ) -> tuple[np.ndarray, Ranges]:
        """Return the sampled rows' (row, trait) traits, and the ranges of all the training rows.

        ``in_layer`` is (trait, layer), with 1 where a trait is the layer's. Ranges are kept only of
        the centres, which are the traits that are values at the point itself.
        """
        describer, training_rows = self.describer, self.splits.rows
        place_in_sample = np.full(len(self.study.labels), -1)
        place_in_sample[sampled_rows] = np.arange(len(sampled_rows))
        sampled_traits = np.empty((len(sampled_rows), len(describer.traits)), np.float32)
        centre_in_layer = in_layer[describer.is_centre]

        batch_ranges = []
        bytes_of_row = row_bytes(self.study.arrays) + sampled_traits[0].nbytes
        for batch in even_slices(len(training_rows), TASK_BYTES // bytes_of_row):
            traits = describer.describe(self._read(training_rows[batch]))
            batch_ranges.append(Ranges.of(traits[:, describer.is_centre], centre_in_layer))
            places = place_in_sample[training_rows[batch]]
            sampled_traits[places[places >= 0]] = traits[places >= 0]
        return sampled_traits, Ranges.joined(batch_ranges)

    def _rows_to_swap(self, sampled_rows: np.ndarray) -> Pool:
        """Read the first of the sampled training rows, which are to measure the weights."""
        rows_in_budget = max(PROCESS_BYTES // row_bytes(self.study.arrays), 2)
        rows = sampled_rows[: min(SWAPPED_PAIRS, rows_in_budget)]
        return Pool.alone(self._read(rows), rows, self.study.labels[rows])

    def _read(self, rows: np.ndarray) -> StoreArrays:
        """Read what the covers select, for these positions of the store."""
        covers = self.describer.covers
        selections = read_parts(self.study.store, list(covers.values()), rows)
        return dict(zip(covers, selections, strict=True))


def plan_applicability(
    applicability: Applicability,
    study: Study,
    covers: Mapping[str, Part],
    training: TrainingSplits,
    group_names: Collection[str],
    seed: int,
) -> ApplicabilityPlan | None:
    """Check the user's `applicability`, and return its plan, or None if it is not wanted."""
    is_switch = isinstance(applicability, bool | np.bool_)
    if is_switch and not applicability:
        return None
    if len(training.rows) < 2:
        raise PatchimpError(
            "The models have fewer than 2 training points, so no area of applicability can be "
            "found. Check their `train`, or pass applicability=False."
        )
    features = study.features | study.other_features
    layers = _channels_by_layer(features, covers, group_names)
    return ApplicabilityPlan(
        study=study,
        describer=Describer.of(study.store, covers, training.rows),
        splits=training,
        channels_of_layer=layers,
        features=features,
        given_weights=None if is_switch else given_weights(applicability, layers, features),
        seed=seed,
    )


def _channels_by_layer(
    features: Features, covers: Mapping[str, Part], group_names: Collection[str]
) -> Features:
    """Return the channels of each layer that the models read. Groups are taken apart again.

    ``features`` maps names to channels, as the result does.
    """
    layer_of: dict[str, str] = {}
    for cover in covers.values():
        layer_of |= cover.feature_of
    for feature, channels in features.items():
        if feature not in group_names:  # it may be a ready-made one-hot set, which no cover knows
            layer_of |= dict.fromkeys(channels, feature)
    layers: Features = {}
    for channel, layer in layer_of.items():
        layers[layer] = (*layers.get(layer, ()), channel)
    return layers
