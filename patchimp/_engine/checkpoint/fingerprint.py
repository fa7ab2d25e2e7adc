"""What must be the same for a run to resume, and how to name what is not.

A fingerprint is made from content. dask's tokens miss edited zarr values and changed globals, and a
model's pickle can change on reloading. Code is never hashed: it is run, and its answers compared.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchimp._core.arrays import digest
from patchimp._routes.rounding import agree, rounding
from patchimp._routes.runner import Runner

# Plain values. An entry's key is its kind, and perhaps a name after a slash.
Fingerprint: TypeAlias = dict[str, Any]

# The words for each kind of entry. Causes come before their effects, and a refusal names only the
# earliest stage in which anything differs.
_STAGES_OF_THE_CALL = [
    {
        "setting": "the setting `{}`",
        "models": "the list of models",
        "rows": "the scored rows",
        "background": "the background points",
        "area": "the cells that are mapped",
    },
    {
        "order": "the order of the rows",
        "donors": "the donors",
        "target": "the target's values",
        "weights": "the rows' weights",
        "learnt": "the weights of model {!r}",
        "inputs": "the inputs of model {!r}",
        "output": "the `output` of model {!r}",
        "scale": "the transform or clip of model {!r}",
        "classes": "the classes of model {!r}",
        "precision": "the precision of model {!r}",
    },
    {"digest": "{}"},
]
_STAGES_OF_THE_DATA = [
    {"values": "the store's values ({})", "layer": "the values of the layer {!r}"},
    {"predictions": "the predictions of model {!r}"},
    {"map_donors": "the donors", "map_draws": "the draws that meet `error`"},
]


def models_fingerprint(runners: Sequence[Runner]) -> Fingerprint:
    """Return a fingerprint of the models, by kind of entry and name, without calling them."""
    fingerprint: Fingerprint = {"models": [runner.bound.name for runner in runners]}
    for runner in runners:
        for kind, entry in _describe_model(runner).items():
            fingerprint[f"{kind}/{runner.bound.name}"] = entry
    return fingerprint


def _describe_model(runner: Runner) -> Fingerprint:
    """Return one model's entries of a fingerprint, by their kinds."""
    bound = runner.bound
    inputs, outputs = bound.inputs, bound.outputs
    channels = [(part.name, part.channels) for part in inputs.parts]
    to_hash: list[Any] = [json.dumps([channels, inputs.layout, inputs.names]).encode()]
    for part in inputs.parts:
        to_hash += [part.mean, part.std, part.fill]
    picked = None if outputs.picker is None else outputs.picker.output  # the `output` setting
    return {
        "output": "a function" if callable(picked) else picked,
        "learnt": bound.adapter.weights_digest(),
        "inputs": digest(to_hash),
        "scale": [bound.scale.name, str(bound.scale.clip)],
        "classes": str([outputs.classes, outputs.model_classes]),
        "precision": str(runner.sample_predictions.dtype),
    }


def predictions_fingerprint(runner: Runner, predictions: np.ndarray) -> Fingerprint:
    """Return a fingerprint's entry that holds some of a model's predictions.

    They need only agree to rounding, which differs with the machine and the size of a batch.
    """
    tolerance = rounding(runner.sample_predictions, runner.bound.rounding_share)
    entry = {"values": predictions.tolist(), "tolerance": tolerance}
    return {f"predictions/{runner.bound.name}": entry}


def column_digest(column: Any) -> str | None:
    """Hash a NumPy or pandas array of any dtype."""
    return digest([pd.util.hash_pandas_object(pd.Series(column), index=False)])


def changes_in_the_call(old: Fingerprint, new: Fingerprint) -> list[str]:
    """Name what differs among the entries that are known before the data are read."""
    return _changes(old, new, _STAGES_OF_THE_CALL)


def changes_in_data(old: Fingerprint, new: Fingerprint) -> list[str]:
    """Name what differs in the data's values, or else in what the models make of them."""
    return _changes(old, new, _STAGES_OF_THE_DATA)


def _changes(old: Fingerprint, new: Fingerprint, stages: Sequence[Mapping[str, str]]) -> list[str]:
    """Name the entries that differ between fingerprints, in the earliest stage that has any.

    Each stage maps a kind of entry to the words for it. A key is a kind, and perhaps "/name".
    """
    for words_of_kind in stages:
        changes = []
        for key in new | old:
            kind, _, name = key.partition("/")
            if kind in words_of_kind and not _is_same(kind, old.get(key), new.get(key)):
                changes.append(words_of_kind[kind].format(name))
        if changes:
            return list(dict.fromkeys(changes))
    return []


def _is_same(kind: str, old_entry: Any, new_entry: Any) -> bool:
    """Compare a fingerprint's entries of one kind: predictions to rounding, and others exactly."""
    if kind != "predictions" or old_entry is None or new_entry is None:
        return old_entry == new_entry
    old_values, new_values = np.array(old_entry["values"]), np.array(new_entry["values"])
    tolerance = max(old_entry["tolerance"], new_entry["tolerance"])
    return old_values.shape == new_values.shape and agree(new_values, old_values, tolerance)
