"""Gradients of a PyTorch module."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from patchimp._inputs.pool import Feed
from patchimp._models.adapters.tensors import map_arrays
from patchimp._models.adapters.torch import TorchAdapter, to_numpy
from patchimp._routes.first_layer.graph import Function, Nest
from patchimp._routes.first_layer.torch.network import TorchNetwork
from patchimp._routes.gradients.path import GradientPath, Pullback


class TorchPath(GradientPath):
    """Mean gradients of a PyTorch module, by autograd."""

    xp = torch
    adapter: TorchAdapter

    def __call__(
        self, own: Sequence[np.ndarray], donors: Sequence[np.ndarray], places: np.ndarray
    ) -> list[list[np.ndarray]]:
        """Return, for each output, its mean gradient at each input between donors and rows.

        ``own`` has each input as (row, ...), and ``donors`` as (draw * row, ...), as the
        gradients are. ``places`` are the (place, draw) fractions of the way from donor to row.
        """
        # A borrowed module must stay on its device until the gradients are back.
        with self.adapter.locked_devices(), self.adapter.lent_module(), torch.no_grad():
            gradients = self.mean_gradients(
                own=[self.tensor(array) for array in own],
                donors=[self.tensor(array) for array in donors],
                places=self.tensor(places),
            )
            return map_arrays(to_numpy, gradients)

    def read_network(self, sample: Feed) -> TorchNetwork:
        """Read the module into a graph."""
        return TorchNetwork(self.adapter, sample)

    def forward(self, *inputs: Tensor) -> Nest:
        """Call the whole module on tensors."""
        copies = [tensor.clone() for tensor in inputs]  # as the module may edit its inputs
        with self.adapter.lent_module() as module:
            return self.adapter.apply(module, copies)

    @staticmethod
    def differentiated(
        function: Function, inputs: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Pullback]:
        """Return a function's results, and a function from gradients at those to its inputs'."""
        tracked = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            results = function(*tracked)

        def pull_back(at_results: Sequence[Tensor]) -> Sequence[Tensor]:
            """Turn the gradients at the function's results into those at its inputs."""
            # One number is differentiated, as passing `grad_outputs` takes a second of imports.
            with torch.enable_grad():
                pairs = zip(results, at_results, strict=True)
                total = torch.stack([(result * gradient).sum() for result, gradient in pairs]).sum()
            return torch.autograd.grad(total, tracked, retain_graph=True, materialize_grads=True)

        return results, pull_back

    def tensor(self, array: np.ndarray) -> Tensor:
        return self.adapter.tensor(array)
