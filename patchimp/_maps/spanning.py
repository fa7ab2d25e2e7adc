"""Choose the few background points that stand for all of them.

A cell's error comes from the ways in which its donors differ from the background. So they are
chosen to match its distribution along each feature, much as a conditioned Latin hypercube is, and
most closely along the features that matter.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from patchimp._core.streams import Stream, generator
from patchimp._inputs.parts import Part, StoredValues
from patchimp._inputs.pool import StoreArrays
from patchimp._inputs.units import Unit

_PASSES = 4  # of exchanging each donor for a better one
_MOST_CLASSES = 16  # of a column that are told apart


def traits(
    values: StoreArrays, covers: Mapping[str, Part], units: Sequence[Unit]
) -> list[np.ndarray]:
    """Describe some rows by (row, trait) ranks from 0 to 1, in one array for each unit.

    A patch's traits are its centre and its mean, and a column's its value or its classes.
    """
    of_channel: dict[str, list[StoredValues]] = defaultdict(list)  # each trait is (row,)
    for array_name, part in covers.items():
        stored = values[array_name]
        if not part.is_column:
            middle = stored.shape[2] // 2
            centres, means = stored[:, :, middle, middle], np.nan_to_num(stored).mean(axis=(2, 3))
            for position, channel in enumerate(part.channels):
                of_channel[channel] += [centres[:, position], means[:, position]]
        elif part.is_numeric:
            of_channel[part.channels[0]].append(pd.Series(stored).to_numpy(float, na_value=np.nan))
        else:
            codes, _ = pd.factorize(pd.Series(stored))
            of_channel[part.channels[0]] += [codes == code for code in range(_MOST_CLASSES)]
    ranks = {channel: _ranks(columns) for channel, columns in of_channel.items()}
    return [np.hstack([ranks[channel] for channel in sorted(unit.channels)]) for unit in units]


def _ranks(columns: list[np.ndarray]) -> np.ndarray:
    """Rank each column's rows from 0 to 1, as (row, column). Missing values come first."""
    table = pd.DataFrame(np.array(columns, float).T)
    return table.rank(pct=True, na_option="top").to_numpy()


def distances(traits_of_units: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Return the (row, row) sum, over the units, of the weighted differences in their traits."""
    from scipy.spatial.distance import pdist, squareform

    scaled = []
    for unit_traits, weight in zip(traits_of_units, weights, strict=True):
        spread = unit_traits.std(axis=0).sum()
        scaled.append(unit_traits * weight / (spread or 1))
    return squareform(pdist(np.hstack(scaled), "cityblock"))


def spanning(distances: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Choose rows that are near to all and far from each other, given (row, row) distances.

    They have about the least energy distance from all the rows. If ``count`` exceeds the rows,
    each is taken equally often.
    """
    row_count = len(distances)
    shuffled = generator(seed, Stream.MAP_DONORS).permutation(row_count)
    if count >= row_count:
        return np.tile(shuffled, count // row_count)
    chosen = shuffled[:count]  # positions among the rows
    mean_to_all, sum_to_chosen = distances.mean(axis=0), distances[chosen].sum(axis=0)
    for _ in range(_PASSES):
        for place in range(count):
            sum_to_chosen -= distances[chosen[place]]
            chosen[place] = np.argmin(count * mean_to_all - sum_to_chosen)
            sum_to_chosen += distances[chosen[place]]
    return chosen
