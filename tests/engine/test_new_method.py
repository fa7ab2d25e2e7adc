"""A method written from CONTRIBUTING.md alone runs on every route and scheduler, and resumes."""

from dataclasses import dataclass
from itertools import combinations

import dask
import numpy as np
import pytest
import xarray as xr
from sklearn.ensemble import RandomForestRegressor

import patchimp as pi
from patchimp._methods.method import Method
from patchimp._methods.question import Question
from tests.engine.support import saved_answers
from tests.reference import field, naive_loop


@dataclass(frozen=True, kw_only=True, eq=False)
class Pairs(Method):
    """How far two features' joint swap departs from the sum of their own."""

    draws: int = 2
    seed: int = 0
    needs_target = False

    def question(self, study):
        return Interactions(self, study)


class Interactions(Question):
    ranked_by = "strength"

    def __init__(self, method, study):
        super().__init__(method, study)
        self.pairs = list(combinations(range(len(self.units)), 2))
        self.names = [f"{self.units[a].name} with {self.units[b].name}" for a, b in self.pairs]

    def predict(self, model, pool):
        swaps = [(unit,) for unit in range(len(self.units))] + self.pairs
        cases = self.runners[model].predict(pool, swaps)
        changes = (cases[1:] - cases[0]).reshape(len(swaps), self.draws, *cases.shape[1:])
        joint = changes[len(self.units) :] - changes[np.array(self.pairs)].sum(axis=1)
        return np.concatenate([cases[:1], *joint])

    def variables(self):
        return {
            "interaction": (("model", "feature", "draw", "point", *self.by_output), self.dtype),
            "strength": (("model", "feature"), float),
        }

    def reduce(self, slab):
        joint = slab.read(self.cases_of(slab.features))
        by_pair = joint.reshape(len(self.names[slab.features]), -1)
        return {"interaction": joint, "strength": np.sqrt(np.square(by_pair).mean(axis=1))}


STORE = field(160, channels=list("abcdefgh"), window=3).drop_vars("soc")
del STORE.attrs["default_target"]


def product(x):
    return x[:, 0, 1, 1] * x[:, 1, 1, 1] + x[:, 2, 1, 1]


def network():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(8, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(4, 1)
    net = torch.nn.Sequential(*layers).requires_grad_(False)
    return net, lambda x: net(torch.tensor(x)).numpy()[:, 0]


def forest():
    pytest.importorskip("numba")
    x = STORE["patches"].values
    trees = RandomForestRegressor(5, random_state=0).fit(x[:, :, 1, 1], product(x))
    return trees, lambda x: trees.predict(x[:, :, 1, 1])


ROUTES = {"first_layer": network, "forest": forest, "direct": lambda: (product, product)}


@pytest.mark.parametrize("route", ROUTES)
def test_it_equals_a_loop(route):
    model, predict = ROUTES[route]()
    result = pi.importance(model, STORE, Pairs(), accelerate="always")
    assert result["route"].item() == route

    def change(*swaps):
        donors = result["donor"].values[0]
        found = naive_loop(lambda s: predict(s["patches"].values), STORE, swaps, donors)
        return found - predict(STORE["patches"].values)

    for first, second in ("ab", "ah", "cd"):
        joint, one, other = change([first, second], [first], [second])
        found = result["interaction"].sel(feature=f"{first} with {second}")[0]
        np.testing.assert_allclose(found, joint - one - other, atol=1e-5)


def test_it_runs_on_a_cluster(cluster, tmp_path):
    call = {"models": [forest()[0], product], "data": STORE, "method": Pairs()}
    expected = pi.importance(**call, accelerate="always")
    assert expected["strength"][1].idxmax().item() == "a with b"
    with dask.config.set(scheduler=cluster), cluster.as_current():
        found = pi.importance(**call, accelerate="always", out=tmp_path / "out")
    assert found["interaction"].chunks
    xr.testing.assert_allclose(found, expected)


def test_it_is_ranked_compared_and_drawn(tmp_path):
    models = {"product": product, "twice": lambda x: 2 * product(x)}
    result = pi.importance(models, STORE, Pairs(), out=tmp_path / "out")
    table = pi.summary(result)
    assert table.index[0] == "a with b"
    expected = result["strength"].mean("model").to_series()
    np.testing.assert_allclose(table["importance"], expected[table.index])

    both = pi.compare({name: result.sel(model=name) for name in models})
    assert both.loc["a with b", "twice"] == pytest.approx(2 * both.loc["a with b", "product"])

    ax = pi.plot(result, top=3)
    assert ax.get_xlabel() == "Strength"
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], table["importance"][:3])
    assert any("Pairs, 2 draws. 2 models, 160 points." in text.get_text() for text in ax.texts)


@pytest.mark.parametrize(
    ("points", "options"),
    [(160, {"ci": 0.95}), (160, {"by": np.arange(160) % 2}), (160, {"combine": "pooled"}), (9, {})],
)
def test_what_needs_its_value_at_each_point_is_refused(points, options):
    result = pi.importance([product, product], STORE, Pairs()).isel(point=slice(points))
    with pytest.raises(pi.PatchimpError, match=r"Leave out|`rows`"):
        pi.summary(result, **options)


def test_it_resumes(tmp_path):
    out, rows = tmp_path / "out", []

    def counted(x):
        rows.append(len(x))
        if len(saved_answers(out)) == stop_at:
            raise KeyboardInterrupt
        return product(x)

    stop_at = 12
    with dask.config.set(scheduler="synchronous"), pytest.raises(KeyboardInterrupt):
        pi.importance(counted, STORE, Pairs(), out=out)
    stop_at, before = None, sum(rows)
    resumed = pi.importance(counted, STORE, Pairs(), out=out)
    assert sum(rows) - before < before / 2
    xr.testing.assert_allclose(resumed, pi.importance(product, STORE, Pairs()))
