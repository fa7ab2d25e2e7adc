"""A Keras model gives the expected gradients of its twin in PyTorch."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch.nn import functional

import patchimp as pi
from tests.routes.first_layer.harness import patches
from tests.routes.gradients.integral import assert_close, naive_terms, solved

X = patches(rows=19)


@pytest.mark.parametrize(("accelerate", "route"), [(True, "first_layer"), (False, "direct")])
def test_two_heads_agree_with_autograd(accelerate, route):
    keras.utils.set_random_seed(0)
    x = keras.Input((7, 7, 8))
    hidden = layers.Flatten()(layers.Conv2D(4, 3, activation="tanh")(layers.Rescaling(0.5)(x)))
    outputs = layers.Dense(2)(hidden)
    model = keras.Model(x, {"soc": outputs[:, :1], "clay": outputs[:, 1:]})
    kernel, bias, dense, _ = map(torch.tensor, model.get_weights())

    def twin(x):
        hidden = functional.conv2d(x / 2, kernel.permute(3, 2, 0, 1), bias).tanh()
        return hidden.permute(0, 2, 3, 1).flatten(1) @ dense

    method = pi.Shapley(draws=2, estimator="gradients")
    result = pi.importance(model, pi.from_arrays(X), method, accelerate=accelerate, progress=False)
    assert result["route"].item() == route
    result = result.sel(target=["soc", "clay"])
    (terms,) = naive_terms(twin, [X], result)
    assert_close(result["attribution"][0], solved(terms, result))
    assert_close(result["cell_attribution"][0], np.abs(terms.mean(axis=0)).mean(axis=0))
