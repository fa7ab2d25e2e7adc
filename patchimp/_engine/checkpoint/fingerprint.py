"""What must be the same for a run to resume, and how to name what is not.

It is made from content. dask's tokens miss edited zarr values and changed globals, and a model's
pickle can change on reloading.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from patchimp._core.arrays import digest
from patchimp._engine.checkpoint.code import code_digest
from patchimp._engine.job import Job
from patchimp._routes import probes
from patchimp._routes.runner import Runner

# A part's key is its kind, and perhaps a name after a slash. Causes come before their effects,
# and a refusal names only the earliest step that differs.
_STEPS = [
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
        "source": "the code of model {!r}",
        "inputs": "the inputs of model {!r}",
        "output": "the `output` of model {!r}",
        "scale": "the transform or clip of model {!r}",
        "classes": "the classes of model {!r}",
        "precision": "the precision of model {!r}",
    },
    {"recipe": "{}"},
    {"values": "the store's values ({})", "layer": "the values of the layer {!r}"},
    dict.fromkeys(["sample", "sums"], "the predictions of model {!r}"),
    {"spanning": "the donors"},
    {"code": "the code of model {!r}"},
]
_STEPS_BEFORE_READING = 3


def of_call(job: Job) -> dict[str, Any]:
    """All that is known before the store is read."""
    parts = {"scheme": job.scheme, "models": [own.name for own in job.runners]} | job.identity()
    for runner in job.runners:
        parts |= {f"{kind}/{runner.name}": value for kind, value in _of_model(runner).items()}
    return json.loads(json.dumps(parts))


def _of_model(runner: Runner) -> dict[str, Any]:
    parts = runner.inputs.parts
    taken = [(part.name, part.channels) for part in parts]
    names = json.dumps([taken, runner.inputs.layout, runner.inputs.names])
    output = runner.outputs.picker and runner.outputs.picker.output
    return {
        "output": "a function" if callable(output) else output,
        "learnt": runner.adapter.weights_digest(),
        "sample": [own.tolist() for own in runner.behaviour()],
        "code": code_digest(runner),
        "inputs": digest(
            [names.encode(), *(own for p in parts for own in (p.mean, p.std, p.fill))]
        ),
        "scale": [runner.scale.name, str(runner.scale.clip)],
        "classes": str([runner.outputs.classes, runner.outputs.own_classes]),
        "precision": str(runner.reference.dtype),
    } | ({"coarse": True} if runner.adapter.rounds_coarsely else {})


def column_digest(values: Any, rows: Any) -> str | None:
    return digest([pd.util.hash_pandas_object(pd.Series(values[rows]), index=False)])


def sums(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A randomly weighted sum and the sum of squares of (row, output), which add over spans."""
    keys = pd.util.hash_array(labels.astype(np.int64))
    weights = (1 + keys / 2.0**64) * np.where(keys % 2, 0.5, -0.5)
    return np.stack([weights @ predictions, np.square(predictions, dtype=float).sum(axis=0)])


def changes(
    old: Mapping[str, Any], new: Mapping[str, Any], is_finished: bool, complete: bool
) -> list[str]:
    """What differs, in words. An unfinished run takes new code, as it then predicts again."""
    both = {**new, **old}
    coarse = {key.replace("coarse/", "sample/", 1) for key in both if key.startswith("coarse/")}
    differing = [key for key in both if not _same(key, old.get(key), new.get(key), key in coarse)]
    for step in _STEPS[: len(_STEPS) - (not is_finished) if complete else _STEPS_BEFORE_READING]:
        named = [key.partition("/") for key in differing]
        if words := [step[kind].format(name) for kind, _, name in named if kind in step]:
            return list(dict.fromkeys(words))
    return []


def _same(key: str, old: Any, new: Any, coarse: bool) -> bool:
    """Predictions need only agree, as another machine or batch size rounds differently."""
    if old is None or new is None or not key.startswith(("sample/", "sums/")):
        return old == new
    pairs = [(np.array(a), np.array(b)) for a, b in zip(old, new, strict=True)]
    if any(a.shape != b.shape for a, b in pairs):
        return False
    if key.startswith("sums/"):
        return probes.agree(*pairs[0], 2e-5 * np.sqrt(pairs[1][0]))
    share = probes.share_for(coarse, 1e-4)
    return all(probes.agree(a, b, probes.rounding(a, share)) for a, b in pairs)
