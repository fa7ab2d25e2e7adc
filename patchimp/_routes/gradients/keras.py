"""Gradients of a Keras model, which only its backend can give."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np

from patchimp._models.adapters.keras import Compiled, KerasAdapter
from patchimp._routes.first_layer.graph import Array, Function
from patchimp._routes.first_layer.keras.network import KerasNetwork
from patchimp._routes.gradients.path import Path, Pullback
from patchimp._routes.route import Unsupported


class KerasPath(Path):
    xp = keras.ops
    network_type = KerasNetwork
    adapter: KerasAdapter

    def __call__(
        self, own: Sequence[np.ndarray], donors: Sequence[np.ndarray], places: np.ndarray
    ) -> list[list[np.ndarray]]:
        return self._compiled(places, *own, *donors)

    @cached_property
    def _compiled(self) -> Compiled:
        def function(places: Array, *ends: Array) -> Any:
            half = len(ends) // 2
            return self.mean_gradients(ends[:half], ends[half:], places)

        return Compiled(function, self.adapter.predictor.variables, self.adapter.jit)

    def batch_for(self, rows: int) -> int:
        return self._compiled.batch_for(rows)

    def forward(self, *inputs: Array) -> Any:
        return keras.tree.map_structure(self.tensor, self.adapter.forward(*inputs))

    @staticmethod
    def differentiated(
        function: Function, inputs: Sequence[Array]
    ) -> tuple[Sequence[Array], Pullback]:
        backend = keras.backend.backend()
        if backend == "jax":
            import jax

            results, pull_back = jax.vjp(lambda *at: list(function(*at)), *inputs)
            return results, lambda seeds: pull_back(list(seeds))
        if backend == "torch":
            from patchimp._routes.gradients.torch import TorchPath

            return TorchPath.differentiated(function, inputs)
        if backend != "tensorflow":
            raise Unsupported(f"Keras's {backend} backend has no gradients")
        import tensorflow as tf

        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            results = function(*inputs)
        return results, lambda seeds: tape.gradient(
            list(results), list(inputs), list(seeds), unconnected_gradients="zero"
        )

    def tensor(self, array: Any) -> Array:
        return keras.ops.cast(keras.ops.convert_to_tensor(array), keras.config.floatx())
