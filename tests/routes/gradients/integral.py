"""Expected gradients the slow way, with one call of autograd for each draw and place."""

import numpy as np
import torch

from patchimp._methods.shapley.donor_graph import DonorGraph
from patchimp._routes.gradients.path import jittered_places


def naive_terms(function, arrays, result):
    """Each element's share, for each array as (draw, row, channel, ..., output)."""
    donors = result["donor"].isel(model=0).values
    tensors = [torch.tensor(array) for array in arrays]
    terms_by_array = [[] for _ in arrays]
    for draw, places in zip(donors, jittered_places(len(donors), 42), strict=True):
        steps = [tensor - tensor[draw] for tensor in tensors]
        for place in places:
            on_path = [
                (tensor[draw] + place * step).requires_grad_()
                for tensor, step in zip(tensors, steps, strict=True)
            ]
            by_output = [
                torch.autograd.grad(output.sum(), on_path, retain_graph=True)
                for output in function(*on_path).reshape(len(draw), -1).T
            ]
            for position, terms in enumerate(terms_by_array):
                gradient = torch.stack([of_output[position] for of_output in by_output], -1)
                terms.append((gradient * steps[position][..., None]).numpy())
    return [
        np.reshape(terms, (len(donors), -1, *terms[0].shape)).mean(axis=1)
        for terms in terms_by_array
    ]


def solved(terms, result):
    """(channel, row, output) values from one array's terms."""
    shares = terms.reshape(*terms.shape[:3], -1, terms.shape[-1]).sum(axis=3)
    return DonorGraph(result["donor"].isel(model=0).values).solve(shares).swapaxes(0, 1)


def assert_close(values, true):
    true = np.reshape(true, np.shape(values))
    np.testing.assert_allclose(values, true, atol=2e-4 * np.abs(true).max())
