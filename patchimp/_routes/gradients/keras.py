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
        return self._compiled(places, *own, *donors)

    @cached_property
    def _compiled(self) -> Compiled:
        def mean_gradients(places: Array, *own_then_donors: Array) -> list[Sequence[Array]]:
            inputs = len(own_then_donors) // 2
            return self.mean_gradients(own_then_donors[:inputs], own_then_donors[inputs:], places)

        return Compiled(mean_gradients, self.adapter.predictor.variables, self.adapter.jit)

    def read_network(self, sample: Feed) -> KerasNetwork:
        return KerasNetwork(self.adapter, sample)

    def batch_for(self, rows: int) -> int:
        return self._compiled.batch_for(rows)

    def forward(self, *inputs: Array) -> Nest:
        return keras.tree.map_structure(self.tensor, self.adapter.forward(*inputs))

    @staticmethod
    def differentiated(
        function: Function, inputs: Sequence[Array]
    ) -> tuple[Sequence[Array], Pullback]:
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
    import jax

    # JAX wants the gradients in the same kind of container as the results.
    results, pull_back = jax.vjp(lambda *tensors: list(function(*tensors)), *inputs)
    return results, lambda at_results: pull_back(list(at_results))


def _differentiated_by_tensorflow(
    function: Function, inputs: Sequence[Array]
) -> tuple[Sequence[Array], Pullback]:
    import tensorflow as tf

    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        results = function(*inputs)

    def pull_back(at_results: Sequence[Array]) -> Sequence[Array]:
        return tape.gradient(
            list(results), list(inputs), list(at_results), unconnected_gradients="zero"
        )

    return results, pull_back
