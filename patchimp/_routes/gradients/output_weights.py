"""The scored outputs as sums of what a network returns, so that they can be differentiated."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._models.adapters.tensors import map_arrays
from patchimp._routes.rounding import agree, rounding
from patchimp._routes.route import Unsupported

_NUDGE = 2**-10  # small enough for probabilities still to pass as summing to 1


def heads(nested: Any) -> list[Any]:
    """What a network returns as a list. Names are sorted, as compiling may reorder them."""
    if isinstance(nested, Mapping):
        nested = [nested[name] for name in sorted(nested)]
    if isinstance(nested, list | tuple):
        return [head for each in nested for head in heads(each)]
    return [nested]


def reading_weights(read: Callable[[Any, int], np.ndarray], raw: Any) -> list[np.ndarray]:
    """For each head, the (value, output) weights by which `read` turns it into outputs."""
    raw = map_arrays(lambda head: np.array(head, np.float64), raw)
    rows = len(heads(raw)[0])
    found = read(raw, rows)

    def nudged(head: int, values: slice) -> np.ndarray:
        count = values.stop - values.start
        copies = map_arrays(lambda each: each[:1].repeat(count, axis=0), raw)
        heads(copies)[head].reshape(count, -1)[:, values] += _NUDGE * np.eye(count)
        return (read(copies, count) - found[0]) / _NUDGE

    flat = [head.reshape(rows, -1) for head in heads(raw)]
    weights = [
        np.concatenate([nudged(at, some) for some in even_slices(head.shape[1], 256)])
        for at, head in enumerate(flat)
    ]
    change = sum((head - head[0]) @ own for head, own in zip(flat, weights, strict=True))
    if not agree(found[0] + change, found, rounding(found)):
        raise Unsupported("what is scored is a curved function of what it returns")
    return [each.astype(np.float32) for each in weights]
