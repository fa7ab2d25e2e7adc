"""The scored outputs as weighted sums of what a network returns, so that they have gradients.

A *returned array* is one of the arrays that a network returns, such as a head for one target.
"""

from collections.abc import Callable, Mapping

import numpy as np

from patchimp._core.arrays import even_slices
from patchimp._models.adapters.tensors import map_arrays
from patchimp._routes.first_layer.graph import Array, Nest
from patchimp._routes.rounding import agree, rounding
from patchimp._routes.route import Unsupported

_NUDGE = 2**-10  # small enough for probabilities still to pass as summing to 1
_NUDGES_AT_ONCE = 256


def returned_arrays(returned: Nest) -> list[Array]:
    """List the arrays that a network returned. Names are sorted, as compiling may reorder them."""
    if isinstance(returned, Mapping):
        return returned_arrays([returned[name] for name in sorted(returned)])
    if not isinstance(returned, list | tuple):
        return [returned]
    arrays = []
    for branch in returned:
        arrays += returned_arrays(branch)
    return arrays


def find_output_weights(
    read: Callable[[Nest, int], np.ndarray], returned: Nest
) -> list[np.ndarray]:
    """Return, for each returned array, the (element, output) weights by which `read` scores it.

    ``read(returned, rows)`` gives (row, output). The weights are found by nudging each element of
    the first row, and must then explain all the other rows.
    """
    returned = map_arrays(lambda array: np.array(array, np.float64), returned)
    row_count = len(returned_arrays(returned)[0])
    predictions = read(returned, row_count)

    def slopes(position: int, elements: slice) -> np.ndarray:
        """Return the (element, output) slopes for some elements of one of the returned arrays."""
        count = elements.stop - elements.start
        copies = map_arrays(lambda array: array[:1].repeat(count, axis=0), returned)
        nudged = returned_arrays(copies)[position].reshape(count, -1)
        nudged[:, elements] += _NUDGE * np.eye(count)
        return (read(copies, count) - predictions[0]) / _NUDGE

    weights_by_array = []
    explained_change = np.zeros(predictions.shape)  # from the first row to each row
    for position, array in enumerate(returned_arrays(returned)):
        flat_rows = array.reshape(row_count, -1)
        element_slices = even_slices(flat_rows.shape[1], _NUDGES_AT_ONCE)
        weights = np.concatenate([slopes(position, elements) for elements in element_slices])
        explained_change += (flat_rows - flat_rows[0]) @ weights
        weights_by_array.append(weights.astype(np.float32))
    if not agree(predictions[0] + explained_change, predictions, rounding(predictions)):
        raise Unsupported("what is scored is a curved function of what it returns")
    return weights_by_array
