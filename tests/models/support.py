"""Whole runs beside the naive loop."""

import warnings

import numpy as np

import patchimp as pi
from tests.reference import naive_predictions


def assert_naive(model, store, predict, route="direct", **options):
    """A run takes this route, and with it or without makes the predictions of `predict(store)`."""
    for accelerate in ("always", False):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*shows no skill")  # most are untrained
            result = pi.permutation_importance(
                model, store, draws=2, accelerate=accelerate, **options
            )
        assert result["route"].item() == (route if accelerate else "direct")
        wanted, _ = naive_predictions(predict, store, result)
        np.testing.assert_allclose(result["prediction"][0], wanted, rtol=1e-4, atol=1e-5)
    assert np.ptp(wanted, axis=0).any()
    return result


def torch_numpy(module, *arrays):
    import torch

    with torch.no_grad():
        return module(*(torch.tensor(np.asarray(array)) for array in arrays)).numpy()
