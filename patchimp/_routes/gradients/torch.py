"""Gradients of a PyTorch module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchimp._models.adapters.torch import TorchAdapter, to_numpy
from patchimp._routes.first_layer.graph import Function
from patchimp._routes.first_layer.torch.network import TorchNetwork
from patchimp._routes.gradients.path import Path, Pullback


class TorchPath(Path):
    xp = torch
    network_type = TorchNetwork
    adapter: TorchAdapter

    def __call__(
        self, own: Sequence[np.ndarray], donors: Sequence[np.ndarray], places: np.ndarray
    ) -> list[list[np.ndarray]]:
        # A borrowed module must stay on its device until the gradients are back.
        with self.adapter.turn(), self.adapter.module(), torch.no_grad():
            ends, starts = ([*map(self.tensor, arrays)] for arrays in (own, donors))
            gradients = self.mean_gradients(ends, starts, self.tensor(places))
            return [[*map(to_numpy, each)] for each in gradients]

    def forward(self, *inputs: Tensor) -> Any:
        with self.adapter.module() as module:  # which may edit its inputs
            return self.adapter.apply(module, [each.clone() for each in inputs])

    @staticmethod
    def differentiated(
        function: Function, inputs: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Pullback]:
        inputs = [each.detach().requires_grad_() for each in inputs]
        with torch.enable_grad():
            results = function(*inputs)

        def pull_back(seeds: Sequence[Tensor]) -> Sequence[Tensor]:
            with torch.enable_grad():  # one number, as `grad_outputs` takes a second to import
                total: Any = sum((a * b).sum() for a, b in zip(results, seeds, strict=True))
            return torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)

        return results, pull_back

    def tensor(self, array: np.ndarray) -> Tensor:
        return self.adapter.tensor(array)
