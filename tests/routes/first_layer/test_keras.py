import pickle
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import keras
import numpy as np
import pytest
from keras import layers, ops

import patchimp as pi
from patchimp._inputs.pool import Cells
from patchimp._models.adapters import adapt
from tests.routes.first_layer.harness import (
    CHANNELS,
    RARE_ROW,
    WINDOW,
    assert_agrees,
    assert_walks_agree,
    feed_of,
    patches,
    shortcut,
    usual_swaps,
)

X = np.ascontiguousarray(np.moveaxis(patches(), 1, -1))
SWAPS = usual_swaps()[:5]


def model_of(body, shape=X.shape[1:]):
    keras.utils.set_random_seed(0)
    x = keras.Input(shape)
    model = keras.Model(x, layers.Dense(1)(layers.Flatten()(body(x))))
    for layer in model._flatten_layers():
        if isinstance(layer, layers.BatchNormalization):
            layer.set_weights(
                list(np.random.default_rng(0).uniform(0.5, 1.5, (4, *layer.gamma.shape)))
            )
    return model


def conv(size=3, **options):
    return layers.Conv2D(4, size, bias_initializer="random_normal", **options)


def residual(x, **options):
    main = layers.BatchNormalization()(conv(padding="same", **options)(x))
    return layers.ReLU()(layers.Add()([main, conv(1, strides=options.get("strides", 1))(x)]))


class Doubling(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.conv = conv()

    def build(self, shape):
        self.conv.build(shape)

    def call(self, x):
        return ops.tanh(self.conv(2 * x))


class Squared(layers.Conv2D):
    """Not the linear layer that its base class is."""

    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs**2, kernel)


REUSABLE = {
    "residual": lambda x: residual(layers.BatchNormalization()(x), strides=2),
    "scaled and cropped": lambda x: conv(2, padding="same", dilation_rate=3, activation="relu")(
        layers.Cropping2D(1)(layers.Normalization(mean=2, variance=3)(x) * 2)
    ),
    "dense": lambda x: layers.Dense(5, "tanh")(layers.Flatten()(x)),
    "nested": lambda x: keras.Sequential([layers.Lambda(ops.abs), Doubling()])(x),
    "augmented": lambda x: layers.RandomFlip()(conv()(x)),
    "rare gate": lambda x: ops.where(x[:, :1, :1, 4:5] > 5, 0.0, conv()(x)),
}

DECLINED = {
    "layer norm": lambda x: conv()(layers.LayerNormalization()(x)),
    "softmax": lambda x: conv()(layers.Activation("softmax")(x)),
    "grouped": lambda x: conv(groups=2)(x),
    "subclass": lambda x: Squared(4, 3)(x),
    "mask": lambda x: layers.LSTM(2)(
        layers.Dense(3)(layers.Masking()(layers.Reshape((-1, CHANNELS))(x)))
    ),
    "half precision": lambda x: conv(dtype="mixed_float16")(x),
}


@pytest.mark.parametrize("body", REUSABLE)
def test_ordinary_networks_take_the_shortcut(body):
    x = X.copy()
    x[RARE_ROW, 0, 0, 4] = 6
    model, feed = model_of(REUSABLE[body]), feed_of(x, last=True)
    swaps = usual_swaps(masks=True) if body == "residual" else SWAPS
    if body == "augmented" and not np.allclose(
        model(*feed.arguments), model.predict_on_batch(*feed.arguments), atol=1e-4
    ):
        pytest.skip("this Keras records augmentation as training, so the trial declines it")
    calls = [len(layer._inbound_nodes) for layer in model._flatten_layers()]
    assert_agrees(shortcut(model, feed, swaps), model.predict_on_batch, feed, swaps)
    assert calls == [len(layer._inbound_nodes) for layer in model._flatten_layers()]


@pytest.mark.parametrize("body", ["residual", "dense", "rare gate"])
def test_ordinary_networks_are_walked(body):
    model, feed = model_of(REUSABLE[body]), feed_of(X, last=True)
    route = shortcut(model, feed, SWAPS).route
    assert_walks_agree(route, model.predict_on_batch, feed, SWAPS)


@pytest.mark.filterwarnings("ignore:Layer .* with a mask")
@pytest.mark.parametrize("body", DECLINED)
def test_traps_are_declined(body):
    assert shortcut(model_of(DECLINED[body]), feed_of(X, last=True), SWAPS) is None


def test_a_sequential_model_is_not_held_to_its_first_batch_size():
    model, feed = (
        keras.Sequential([conv(), layers.Flatten(), layers.Dense(1)]),
        feed_of(X, last=True),
    )
    model(X[:4])
    assert_agrees(shortcut(model, feed, SWAPS), model.predict_on_batch, feed, SWAPS)


def test_a_subclassed_model_takes_the_shortcut():
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.drop, self.last = Doubling(), layers.Dropout(0.5), layers.Dense(2)

        def call(self, inputs, training=False):
            patch, depth = inputs
            return (
                self.last(self.drop(ops.mean(self.first(patch), (1, 2)), training=training)) * depth
            )

    model, feed = Subclassed(), feed_of(X, X[:, 0, 0, :1], last=True)
    model(list(feed.arguments))
    swaps = [*SWAPS, {1: Cells(np.array([0]))}]
    assert_agrees(
        shortcut(model, feed, swaps), lambda *x: model.predict_on_batch(list(x)), feed, swaps
    )


def test_dict_inputs_come_in_the_order_written_and_heads_by_name():
    inputs = {name: keras.Input((CHANNELS,), name=name) for name in ("second", "first")}
    hidden = layers.Dense(3, "tanh")(inputs["second"]) - 2 * layers.Dense(3)(inputs["first"])
    model = keras.Model(inputs, {"sand": layers.Dense(1)(hidden), "clay": layers.Dense(1)(hidden)})
    second, first = X[:, 0, 0], X[:, 1, 1]
    expected = model.predict_on_batch({"second": second, "first": first})
    adapter = adapt(model, None, {"verbose": 0})
    for name, head in adapter(second, first).items():
        np.testing.assert_allclose(head, expected[name], atol=1e-6)
    feed = feed_of(second, first, last=True)
    assert_agrees(shortcut(model, feed, SWAPS), adapter, feed, SWAPS)


def test_a_model_with_its_own_layers_travels_and_serves_threads():
    model = model_of(lambda x: Doubling()(x))
    adapter = adapt(model, None, {})
    arrived = pickle.loads(cloudpickle.dumps(adapter))
    assert arrived.weights_digest() == adapter.weights_digest()
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda rows: arrived(X[:rows]), range(1, len(X) + 1)))
    for each in found:
        np.testing.assert_allclose(each, model.predict_on_batch(X)[: len(each)], atol=1e-5)
    model.layers[-1].bias.assign_add([1.0])
    assert adapter.weights_digest() != arrived.weights_digest()


def test_a_model_that_does_not_fit_is_named_clearly():
    with pytest.raises(pi.PatchimpError, match="not a built Keras model"):
        adapt(keras.Sequential([layers.Dense(1)]), None, {})
    adapter = adapt(model_of(conv()), None, {})
    with pytest.raises(pi.PatchimpError, match=rf"\({WINDOW}, {WINDOW}, {CHANNELS}\).*layout"):
        adapter(patches())
    with pytest.raises(pi.PatchimpError, match="takes 1 inputs"):
        adapter(X, X)


def test_five_channels_of_five_by_five_give_the_same_in_either_layout():
    x = patches(40, 5, 5)
    model = model_of(conv(activation="relu"), (5, 5, 5))

    def channels_first(batch):
        return model.predict_on_batch(np.moveaxis(batch, 1, -1))

    store = pi.from_arrays(x, target=channels_first(x).ravel())
    result = pi.importance({"keras": model, "function": channels_first}, store, accelerate="always")
    assert list(result["route"].values) == ["first_layer", "direct"]
    np.testing.assert_allclose(*result["prediction"].values, atol=1e-5)


def test_a_function_around_predict_leaves_the_model_whole():
    model = model_of(conv())
    before = model.predict(X, verbose=0)
    store = pi.from_arrays(X, target=before.ravel(), layout="channels_last")
    wrapped = pi.Model(lambda x: model.predict(x, verbose=0), pi.Inputs(layout="channels_last"))
    pi.permutation_importance(wrapped, store, draws=1, features="channel_0")
    np.testing.assert_array_equal(model.predict(X, verbose=0), before)
