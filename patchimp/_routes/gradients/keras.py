"""Gradients of a Keras model, which only its backend can give."""

from collections.abc import Sequence
from functools import cached_property

import keras
import numpy as np

from patchimp._inputs.pool import Feed
from patchimp._models.adapters.keras import Compiled, KerasAdapter
from patchimp._routes.first_layer.graph import Array, Function, Nest
from patchimp._routes.first_layer.keras.network import KerasNetwork
from patchimp._routes.gradients.path import GradientPath, Pullback
from patchimp._routes.route import Unsupported


class KerasPath(GradientPath):
    """Mean gradients of a Keras model, compiled as one function."""

    xp = keras.ops
    adapter: KerasAdapter

    def __call__(
        self, own: Sequence[np.ndarray], donors: Sequence[np.ndarray], places: np.ndarray
    ) -> list[list[np.ndarray]]:
        """Return, for each output, its mean gradient at each input between donors and rows.

        ``own`` has each input as (row, ...), and ``donors`` as (draw * row, ...), as the
        gradients are. ``places`` are the (place, draw) fractions of the way from donor to row.
        """
        return self._compiled(places, *own, *donors)

    @cached_property
    def _compiled(self) -> Compiled:
        """`mean_gradients` as a compiled function of the places, the rows' and donors' inputs."""

        def mean_gradients(places: Array, *own_then_donors: Array) -> list[Sequence[Array]]:
            """Average the gradients at these places between the donors and the rows."""
            input_count = len(own_then_donors) // 2
            return self.mean_gradients(
                own_then_donors[:input_count], own_then_donors[input_count:], places
            )

        return Compiled(mean_gradients, self.adapter.predictor.variables, self.adapter.jit)

    def read_network(self, sample: Feed) -> KerasNetwork:
        """Read the model into a graph."""
        return KerasNetwork(self.adapter, sample)

    def padded_batch_size(self, rows: int) -> int:
        """Return the size to which a batch of so many rows is filled up, as few are compiled."""
        return self._compiled.padded_batch_size(rows)

    def forward(self, *inputs: Array) -> Nest:
        """Call the whole model on tensors, and cast what it returns to Keras's floats."""
        return keras.tree.map_structure(self.tensor, self.adapter.forward(*inputs))

    @staticmethod
    def differentiated(
        function: Function, inputs: Sequence[Array]
    ) -> tuple[Sequence[Array], Pullback]:
        """Return a function's results, and a function from gradients at those to its inputs'."""
        backend = keras.backend.backend()
        if backend == "jax":
            return _differentiated_by_jax(function, inputs)
        if backend == "tensorflow":
            return _differentiated_by_tensorflow(function, inputs)
        if backend == "torch":
            from patchimp._routes.gradients.torch import TorchPath

            return TorchPath.differentiated(function, inputs)
        raise Unsupported(f"Keras's {backend} backend has no gradients")

    def tensor(self, array: Array) -> Array:
        return keras.ops.cast(keras.ops.convert_to_tensor(array), keras.config.floatx())


def _differentiated_by_jax(
    function: Function, inputs: Sequence[Array]
) -> tuple[Sequence[Array], Pullback]:
    """Return a function's results, and a function from gradients at those to its inputs'."""
    import jax

    # JAX wants the gradients in the same kind of container as the results.
    results, pull_back = jax.vjp(lambda *tensors: list(function(*tensors)), *inputs)
    return results, lambda at_results: pull_back(list(at_results))


def _differentiated_by_tensorflow(
    function: Function, inputs: Sequence[Array]
) -> tuple[Sequence[Array], Pullback]:
    """Return a function's results, and a function from gradients at those to its inputs'."""
    import tensorflow as tf

    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        results = function(*inputs)

    def pull_back(at_results: Sequence[Array]) -> Sequence[Array]:
        """Turn the gradients at the function's results into those at its inputs."""
        return tape.gradient(
            list(results), list(inputs), list(at_results), unconnected_gradients="zero"
        )

    return results, pull_back
