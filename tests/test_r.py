"""The page for R users runs on real R, and gives R's own predictions. It skips without R."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import pandas as pd
import pytest

import patchimp as pi
from docs.draw import FENCE, ROOT

PAGE = ROOT / "docs/r.md"
R_PACKAGES = ["reticulate", "ranger", "mgcv", "maxnet"]

R_CHECKS = """
same <- function(first, second) stopifnot(isTRUE(all.equal(c(first), c(second), 1e-6, check.attributes = FALSE)))
refused <- function(call, words) stopifnot(grepl(words, tryCatch(call, error = conditionMessage)))

held_out <- covariates[!train, ]
same(result$baseline_prediction$values, predict(forest, held_out)$predictions)
same(curves$baseline_prediction$values, predict(additive, plots[!train, ]))
same(species$baseline_prediction$values, suitability(sightings[!train, ]))

swapped <- held_out
donors <- result$donor$values[1, 1, ] + 1
swapped[c("ndvi", "ndvi_mean5")] <- covariates[donors, c("ndvi", "ndvi_mean5")]
same(result$prediction$sel(feature = "ndvi")$values[1, 1, ], predict(forest, swapped)$predictions)
stopifnot(rownames(ranking)[1] == "wetness", rownames(needed)[1] == "wetness")
stopifnot(file.exists("ranking.png", "maps/prediction.tif"))

cell <- data.frame(x = maps$x$values[5], y = maps$y$values[7])
at_cell <- inputs$arrays(patchimp$extract("landscape/rasters", cell, window = 5,
  categorical = list(geology = c(10, 20, 30))))[[1]]
same(maps$prediction$values[7, 5], predict(forest, at_cell)$predictions)

plots$soil <- cut(carbon, quantile(carbon, 0:3 / 3), c("sand", "peat", "loam"), include.lowest = TRUE)
soils <- plots[c("wetness_mean5", "ndvi", "use", "soil")]
classifier <- ranger(soil ~ ., soils[train, ], probability = TRUE, num.trees = 50)
odds <- function(x) {
  stopifnot(identical(levels(x$use), c("wood", "crop")))
  predict(classifier, x)$predictions
}
classes <- patchimp$importance(patchimp$Model(odds, train = train), soils, target = "soil")
same(classes$baseline_prediction$sel(label = "sand")$values, odds(soils[!train, ])[, "sand"])

refused(patchimp$importance(patchimp$Model(odds, train = 1:100), soils, target = "soil"), "logical vector")
refused(patchimp$importance(patchimp$Model(forest, inputs), store), "function that predicts")
"""  # noqa: E501


def code_blocks(language):
    blocks = FENCE.findall(PAGE.read_text())
    return "\n".join(code for its_language, _, code in blocks if its_language == language)


@pytest.fixture(scope="module")
def rscript():
    program = shutil.which("Rscript")
    if program is None:
        pytest.skip("R is not installed")
    loading = "; ".join(f"loadNamespace('{package}')" for package in R_PACKAGES)
    if subprocess.run([program, "-e", loading], capture_output=True).returncode:
        pytest.skip(f"R lacks one of {', '.join(R_PACKAGES)}")
    return program


def test_from_r(rscript, tmp_path):
    (tmp_path / "page.R").write_text(code_blocks("r") + R_CHECKS)
    environment = os.environ | {"RETICULATE_PYTHON": sys.executable}
    done = subprocess.run(
        [rscript, "page.R"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(find_spec("rpy2") is None, reason="rpy2 is not installed")
def test_from_python(rscript, tmp_path):
    check = (
        "import numpy\n"
        "in_r = predict_in_r(forest, to_r(*inputs.arrays(store, ~train)))\n"
        "numpy.testing.assert_allclose(result['baseline_prediction'][0], in_r)\n"
    )
    command = [sys.executable, "-c", code_blocks("python") + check]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def soils():
    """Three classes whose levels are not in alphabetical order, and a function that knows them."""
    wetness = np.linspace(0, 3, 90, endpoint=False)
    soil = pd.cut(wetness, [0, 1, 2, 3], right=False, labels=["sand", "peat", "loam"])

    def odds(table):
        return 0.05 + 0.85 * np.eye(3)[table["wetness"].to_numpy().astype(int)]

    return pd.DataFrame({"wetness": wetness, "soil": soil}), odds


@pytest.fixture
def as_if_from_r(monkeypatch):
    monkeypatch.setitem(sys.modules, "rpytools", ModuleType("rpytools"))


def accuracy(model, table):
    return pi.importance(model, table, target="soil")["baseline"].sel(metric="accuracy").item()


def test_from_r_probabilities_follow_the_levels(soils, as_if_from_r):
    table, odds = soils
    assert accuracy(odds, table) == 1


def test_columns_that_are_named_for_classes_go_by_their_names(soils):
    table, odds = soils
    names = ["sand", "peat", "loam"]
    assert accuracy(lambda rows: pd.DataFrame(odds(rows), columns=names), table) == 1


@pytest.mark.parametrize("options", [{"train": [1, 2, 3]}, {"rows": [1.0, 2.0]}, {"output": 2}])
def test_from_r_positions_are_refused(soils, as_if_from_r, options):
    table, odds = soils
    with pytest.raises(pi.PatchimpError, match="R counts from 1"):
        pi.importance(pi.Model(odds, **options), table, target="soil")


def test_whole_floats_serve_for_integers(tmp_path):
    rasters, points = pi.datasets.landscape(tmp_path, points=40.0)
    store = pi.extract(rasters, points, window=3.0, crs=32632.0, target="carbon")
    assert store.sizes["row"] == 3
    assert pi.Permutation(draws=10.0, seed=1.0) == pi.Permutation(draws=10, seed=1)
    assert pi.Inputs([1.0, 3.0]) == pi.Inputs([1, 3])
    with pytest.raises(pi.PatchimpError, match="whole number"):
        pi.Permutation(draws=2.5)
