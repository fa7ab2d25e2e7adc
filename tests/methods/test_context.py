import numpy as np
import pytest

import patchimp as pi
from tests.reference import field

STEPS = np.maximum.outer(*[np.abs(np.arange(7) - 3)] * 2)


def used(predict, method, inputs=None):
    store = field(window=7)
    inputs = inputs or pi.Inputs()
    result = pi.importance(
        pi.Model(predict, inputs), store, method, target=predict(*inputs.arrays(store))
    )
    nonzero = (result["importance"] != 0).any(["metric", "model", "draw"])
    return list(result["feature"].values[nonzero]), result, store


def test_a_model_of_the_centre_scores_exactly_zero_on_every_ring():
    names, result, _ = used(lambda x: x[:, :, 3, 3].sum(axis=1), pi.Context())
    assert names == ["centre"]
    assert result["cells"].values.tolist() == [1, 8, 16, 24, 48]


def test_a_model_of_ring_2_scores_only_there_and_on_the_union():
    names, *_ = used(lambda x: x[:, 0][:, STEPS == 2].sum(axis=1), pi.Context())
    assert names == ["ring 2", "all but centre"]


def test_named_rings_equal_a_loop_with_the_donors_of_a_permutation():
    def predict(small, large):
        return np.tanh(small).sum(axis=(1, 2, 3)) + large[:, 1].max(axis=(1, 2))

    method = pi.Context(rings={"near": [0, 1], "far": [3]}, within=50)
    _, result, store = used(predict, method, pi.Inputs([4, 7]))
    donors = pi.donors(store, within=50).values
    patches = store["patches"].values
    for name, rings in method.rings.items():
        for draw, donor in enumerate(donors):
            mixed = np.where(np.isin(STEPS, rings), patches[donor], patches)
            found = result["prediction"].sel(feature=name)[0, draw]
            np.testing.assert_allclose(found, predict(mixed[..., 1:5, 1:5], mixed), atol=1e-5)


def test_per_feature():
    names, *_ = used(lambda x: x[:, 0, 3, 3] + x[:, 2, 0, 0], pi.Context(per_feature=True))
    assert names == ["a: centre", "c: all but centre"]


def test_by_window():
    names, result, _ = used(lambda s, _: s[:, 0, 1, 1], pi.Context(by="window"), pi.Inputs([3, 7]))
    assert names == ["window 3"]
    assert result["cells"].values.tolist() == [9, 49]


def test_a_ring_beyond_the_window_is_refused():
    with pytest.raises(pi.PatchimpError, match="ends at ring 3"):
        used(lambda x: x[:, 0, 3, 3], pi.Context(rings={"far": [4]}))
