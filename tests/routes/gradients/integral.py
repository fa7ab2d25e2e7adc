"""Expected gradients the slow way, with one call of autograd for each draw and place."""

import numpy as np
import torch

from patchimp._methods.shapley.donor_graph import DonorGraph
from patchimp._routes.gradients.path import jittered_places


def naive_terms(function, arrays, result):
    """Each element's share, for each array as (draw, row, channel, ..., output)."""
    donors = result["donor"].isel(model=0).values
    own, terms = [torch.tensor(array) for array in arrays], []
    for chosen, places in zip(donors, jittered_places(len(donors), 42), strict=True):
        for place in places:
            at = [(x[chosen] + place * (x - x[chosen])).requires_grad_() for x in own]
            outputs = function(*at)
            by_output = [
                torch.autograd.grad(output.sum(), at, retain_graph=True)
                for output in outputs.reshape(len(chosen), -1).T
            ]
            gradients = [torch.stack(each, -1) for each in zip(*by_output, strict=True)]
            terms.append(
                [g * (x - x[chosen])[..., None] for g, x in zip(gradients, own, strict=True)]
            )
    by_array = (torch.stack(each).numpy() for each in zip(*terms, strict=True))
    return [each.reshape(len(donors), -1, *each.shape[1:]).mean(axis=1) for each in by_array]


def solved(terms, result):
    """(channel, row, output) values from one array's terms."""
    shares = terms.reshape(*terms.shape[:3], -1, terms.shape[-1]).sum(axis=3)
    return DonorGraph(result["donor"].isel(model=0).values).solve(shares).swapaxes(0, 1)


def assert_close(found, true):
    true = np.reshape(true, np.shape(found))
    np.testing.assert_allclose(found, true, atol=2e-4 * np.abs(true).max())
