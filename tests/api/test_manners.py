"""What a notebook shows of the main calls."""

import inspect
from dataclasses import fields

import numpy as np
import pytest

import patchimp as pi
from tests.reference import driver, field


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {own.name: own.default for own in parameters if own.kind is own.KEYWORD_ONLY}


def test_signatures_spell_out_the_options_with_their_defaults():
    of_method = {own.name: own.default for own in fields(pi.Permutation)}
    assert defaults(pi.permutation_importance) == of_method | defaults(pi.importance)
    of_running = defaults(pi.importance).keys() - defaults(pi.estimate).keys()
    assert of_running == {"out", "overwrite", "progress", "compute"}
    of_runs_and_maps = defaults(pi.importance) | defaults(pi.map_attribution) | {"rasters": None}
    assert defaults(pi.estimate) == {
        name: default for name, default in of_runs_and_maps.items() if name not in of_running
    }


@pytest.mark.parametrize("function", [pi.permutation_importance, pi.estimate])
def test_a_mistyped_option_is_named(function):
    with pytest.raises(pi.PatchimpError, match="Did you mean 'groups'"):
        function(driver, field(), group={})


def test_a_model_and_an_estimate_display_briefly():
    assert repr(pi.Model(driver, output=1)) == "Model(driver, output=1)"
    model = pi.Model(
        "net.onnx",
        pi.Inputs({"image": 3}),
        transform=(np.log, np.exp),
        train=np.arange(2000) < 1500,
        rows={"fold": [1, 2]},
        expected=np.zeros(500),
    )
    assert repr(model).splitlines() == [
        "Model(",
        "    'net.onnx',",
        "    inputs=Inputs({'image': 3}, channels=None, layout='channels_first'),",
        "    transform=[log, exp],",
        "    train=<1,500 of 2,000 rows>,",
        "    rows={'fold': [1, 2]},",
        "    expected=<500 values>,",
        ")",
    ]
    assert "Predictions:  960\n" in repr(pi.estimate(driver, field()))


@pytest.mark.parametrize("function", [pi.importance, pi.estimate])
def test_a_method_s_setting_is_shown_where_it_goes(function):
    with pytest.raises(pi.PatchimpError, match=r"method=pi\.Permutation\(draws=10\)"):
        function(driver, field(), draws=10)
    with pytest.raises(pi.PatchimpError, match=r"method=pi\.Shapley\(draws=10\)"):
        function(driver, field(), pi.Shapley(), draws=10)
    with pytest.raises(pi.PatchimpError, match=r"method=pi\.Effects\(bins=5\)"):
        function(driver, field(), bins=5)
    with pytest.raises(pi.PatchimpError, match="Did you mean 'groups'"):
        function(driver, field(), gruops={})
