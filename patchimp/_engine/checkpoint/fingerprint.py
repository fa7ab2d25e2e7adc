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
from patchimp._engine.job import Entry, Job
from patchimp._models import probes


def column_digest(values: Any, rows: np.ndarray) -> str | None:
    return digest([pd.util.hash_pandas_object(pd.Series(values[rows]), index=False)])


def fingerprint(job: Job, settings: Mapping[str, Any]) -> dict[str, Any]:
    """All but the store's values, by the words that a refusal uses for each part."""
    parts = {f"the setting `{name}`": value for name, value in settings.items()}
    parts["the list of models"] = [entry.runner.name for entry in job.entries]
    cohorts = [job.cohorts[entry.cohort] for entry in job.entries]
    parts["the scored rows"] = digest(np.sort(job.labels[cohort.rows]) for cohort in cohorts)
    parts["the order of the rows"] = digest([job.labels[job.points]])
    parts["the donors"] = digest(job.labels[own] for c in cohorts for own in (c.rows, c.donors))
    parts["the target's values"] = digest(entry.scorer.observed for entry in job.entries)
    parts["the rows' weights"] = digest(entry.scorer.weights for entry in job.entries)
    for entry in job.entries:
        parts |= _of_model(entry)
    return json.loads(json.dumps(parts))


def _of_model(entry: Entry) -> dict[str, Any]:
    runner = entry.runner
    inputs = [(part.name, part.channels) for part in runner.feed.parts]
    scaling = [own for part in runner.feed.parts for own in (part.mean, part.std, part.fill)]
    model = f"model {runner.name!r}"
    return {
        f"the weights of {model}": runner.adapter.weights_digest(),
        f"the predictions of {model}": [own.tolist() for own in runner.behaviour()],
        f"the inputs of {model}": [
            digest([json.dumps([inputs, runner.feed.layout]).encode()]),
            digest([*scaling, *(runner.feed.means or ())]),
        ],
        f"the transform or clip of {model}": [runner.scale.name, str(runner.scale.clip)],
        f"the classes of {model}": str([runner.outputs.classes, runner.outputs.own_classes]),
        f"the precision of {model}": str(runner.reference.dtype),
    }


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The parts that both have and that differ, without those that only follow from others."""
    changed = [name for name in new if name in old and not _same(name, old[name], new[name])]
    if "the scored rows" in changed:
        return [
            name for name in changed if name.startswith(("the setting", "the scored", "the list"))
        ]
    if any(name.startswith("the setting") or name == "the donors" for name in changed):
        return [name for name in changed if not name.startswith(("the target's", "the rows'"))]
    return changed


def _same(name: str, old: Any, new: Any) -> bool:
    if not name.startswith("the predictions of"):
        return old == new
    # Another machine or batch size rounds differently.
    pairs = [(np.array(a), np.array(b)) for a, b in zip(old, new, strict=True)]
    return all(
        a.shape == b.shape and probes.agree(a, b, probes.rounding(a, 1e-4)) for a, b in pairs
    )
