"""Choose the few background points that stand for all of them.

A cell's error comes from the ways in which its donors differ from the background. So they are
chosen to match its distribution along each feature, much as a conditioned Latin hypercube is, and
most closely along the features that matter.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from patchimp._inputs.parts import Part
from patchimp._inputs.units import Unit

_ROUNDS = 4  # of exchanging each donor for a better one


def traits(
    values: Mapping[str, Any], covers: Mapping[str, Part], units: Sequence[Unit]
) -> list[np.ndarray]:
    """For each unit, (row, trait) numbers from 0 to 1: ranks of centres and means, and classes."""
    found: dict[str, list[np.ndarray]] = {}
    for name, part in covers.items():
        own = values[name]
        if not part.is_column:
            middle = own.shape[2] // 2
            means = np.nan_to_num(own).mean(axis=(2, 3))
            for at, channel in enumerate(part.channels):
                found.setdefault(channel, []).extend([own[:, at, middle, middle], means[:, at]])
        elif part.is_numeric:
            found.setdefault(part.channels[0], []).append(own)
        else:
            codes = pd.factorize(pd.Series(own))[0]
            found.setdefault(part.channels[0], []).extend(codes == n for n in range(16))
    return [_ranks([own for c in sorted(unit.channels) for own in found[c]]) for unit in units]


def _ranks(columns: list[Any]) -> np.ndarray:
    table = pd.DataFrame(dict(enumerate(columns))).astype(float)
    return table.rank(pct=True, na_option="top").to_numpy()


def distances(of_units: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Between all rows: each unit's mean absolute difference in its traits, weighted."""
    from scipy.spatial.distance import pdist, squareform

    scaled = [
        own * weight / (own.std(axis=0).sum() or 1)
        for own, weight in zip(of_units, weights, strict=True)
    ]
    return squareform(pdist(np.hstack(scaled), "cityblock"))


def spanning(apart: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Rows that are near to all and far from each other: of about the least energy distance."""
    chosen = np.random.default_rng([seed, 4]).permutation(len(apart))
    if count >= len(apart):
        return np.resize(chosen, count - count % len(apart))
    chosen, to_all = chosen[:count], apart.mean(axis=0)
    to_chosen = apart[chosen].sum(axis=0)
    for slot in np.tile(np.arange(count), _ROUNDS):
        to_chosen -= apart[chosen[slot]]
        chosen[slot] = np.argmin(count * to_all - to_chosen)
        to_chosen += apart[chosen[slot]]
    return chosen
