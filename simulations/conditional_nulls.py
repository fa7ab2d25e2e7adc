"""How often does `Conditional` call a mere proxy important, and how often does it find the driver?

    python -m simulations.conditional_nulls [--samples N] [--cases WORD ...] [--vindum FOLDER]

The target is a signal made from the driver, plus noise of the same variance. The proxy says nothing
more about it, but the model is the mean of the signal and of what the proxy says of the signal. A
feature is called important when its default 95% interval lies above zero. `Permutation` meets the
first quarter of the samples. Vindum's patches stay as they are and only the noise is drawn again;
without its folder, those cases are left out.
"""

import argparse
import os
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.stats import norm, rankdata

import patchimp as pi
from benchmarks.timing import print_header, print_row

RHO = 0.9
NOISE = np.sqrt(1 - RHO**2)
CLASS_EDGES = [-0.7, 0, 0.7]
CLASS_MEANS = [-1.3, -0.3, 0.3, 1.3]
VINDUM = Path(os.environ.get("PATCHIMP_DATA", Path(__file__).parents[2] / "shared/data"), "vindum")


def centre(cells):
    return cells[..., cells.shape[-2] // 2, cells.shape[-1] // 2]


def whole(cells):
    return cells.mean(axis=(-2, -1))


def u_shape(values):
    """Return the square of standard normal values, with mean 0 and variance 1."""
    return (values**2 - 1) / np.sqrt(2)


class Tie(NamedTuple):
    """How a proxy follows a driver. Its inputs are standard normal, and so about is its signal."""

    signal: Callable  # of the driver and a third layer
    layers: Callable  # makes (driver, proxy) from two independent layers and the third
    hint: Callable = lambda proxy: proxy  # what the proxy says of the signal


def noisy_copy_of(signal):
    """Return the tie in which the proxy is the signal plus noise."""
    return Tie(
        signal, lambda first, second, third: (first, RHO * signal(first, third) + NOISE * second)
    )


TIES = {
    "linear": noisy_copy_of(lambda driver, third: driver),
    "skewed": Tie(
        signal=lambda driver, third: driver,
        layers=lambda first, second, third: (first, np.exp(2 * (RHO * first + NOISE * second))),
        hint=lambda proxy: np.log(proxy) / 2,
    ),
    "U-shaped": noisy_copy_of(lambda driver, third: u_shape(driver)),
    "cosine": noisy_copy_of(lambda driver, third: np.sqrt(2) * np.cos(2.5 * driver)),
    "product": noisy_copy_of(lambda driver, third: driver * third),
    # The driver sets only the proxy's spread, so the proxy's size is a hint.
    "heteroscedastic": Tie(
        signal=lambda driver, third: driver,
        layers=lambda first, second, third: (first, np.exp(first) * second),
        hint=lambda proxy: (np.log(np.abs(proxy) + 0.05) + 0.4) / 1.3,
    ),
    # The driver is U-shaped in the proxy, so given the driver the proxy has two modes.
    "reversed": Tie(
        signal=lambda driver, third: driver,
        layers=lambda first, second, third: (RHO * u_shape(second) + NOISE * first, second),
        hint=u_shape,
    ),
}


class Sample(NamedTuple):
    """One data set with its model, the names of its two features, and how to ask for them."""

    model: Callable
    store: xr.Dataset
    driver: str
    proxy: str
    options: dict


@dataclass(frozen=True)
class Simulated:
    """Layers of Gaussian patches: the driver, the proxy, and others that are independent."""

    tie: str = "linear"
    points: int = 300
    channels: int = 10
    window: int = 3
    clusters: int = 0  # which hold half of the variance of each layer and of the noise
    read: Callable = field(default=centre)  # what the target and the model read of a patch
    classes: bool = False  # whether the proxy is cut into four classes
    grouped: bool = False  # whether the proxy has a noisy twin, and the two are one group
    missing: str = ""  # the layer that lacks a fifth of its patches
    scored_in_gaps: bool = True  # whether the points that lack it have a target

    def draw(self, rng):
        cells, noise, xy = self.independent_layers(rng)
        tie = TIES[self.tie]
        cells[:, 0], cells[:, 1] = tie.layers(cells[:, 0], cells[:, 1], cells[:, 2])
        target = self.read(tie.signal(cells[:, 0], cells[:, 2])) + noise
        names = ["driver", "proxy", *(f"other{n}" for n in range(self.channels - 2))]
        options = {"features": ["driver", "proxy"]}
        if self.grouped:
            cells[:, -1] = cells[:, 1] + NOISE * cells[:, -1]
            options = {"groups": {"driver": ["driver"], "proxy": ["proxy", names[-1]]}}
        if self.missing:
            in_gap = rng.random(self.points) < 0.2
            cells[in_gap, names.index(self.missing)] = np.nan
            if not self.scored_in_gaps:
                target[in_gap] = np.nan
        features = names
        if self.classes:
            codes = np.digitize(cells[:, 1:2], CLASS_EDGES)
            one_hot = codes == np.arange(4)[:, None, None]
            cells = np.hstack([cells[:, :1], cells[:, 2:], one_hot])
            features = ["driver", *names[2:], *["proxy"] * 4]
            names = ["driver", *names[2:], *(f"proxy_{n}" for n in range(4))]
        store = pi.from_arrays(cells, channels=names, target=target, x=xy[:, 0], y=xy[:, 1])
        store = store.assign_coords(feature=("channel", features))
        return Sample(self.predict, store, "driver", "proxy", options)

    def independent_layers(self, rng):
        """Return standard normal patches, the target's noise, and the points' coordinates."""
        xy = rng.uniform(0, 10_000, (self.points, 2))
        shape = self.points, self.channels + 1, 1, 1
        levels = rng.normal(size=shape)
        if self.clusters:
            cluster = rng.integers(self.clusters, size=self.points)
            xy = xy[cluster] + rng.normal(0, 100, (self.points, 2))
            levels = (levels + rng.normal(size=shape)[cluster]) / np.sqrt(2)
        texture = rng.normal(size=(self.points, self.channels, self.window, self.window))
        cells = np.sqrt(0.7) * levels[:, 1:] + np.sqrt(0.3) * texture
        return cells, levels[:, 0].ravel(), xy

    def predict(self, cells):
        tie = TIES[self.tie]
        if self.classes:
            third, proxy = cells[:, 1], np.tensordot(cells[:, -4:], CLASS_MEANS, (1, 0))
        elif self.grouped:
            third, proxy = cells[:, 2], (cells[:, 1] + cells[:, -1]) / 2
        else:
            third, proxy = cells[:, 2], cells[:, 1]
        signal = np.nan_to_num(tie.signal(cells[:, 0], third))
        return self.read(signal + np.nan_to_num(tie.hint(proxy))) / 2


@cache
def vindum(folder):
    points = {"target": "SOM", "x": "UTMX", "y": "UTMY"}
    return pi.extract(folder / "cov", folder / "Vindum_SOM.csv", window=5, **points).compute()


@dataclass(frozen=True)
class Real:
    """The target and the model read two real layers through their normal scores."""

    folder: Path
    driver: str
    proxy: str

    def draw(self, rng):
        store = vindum(self.folder)
        channels = store.indexes["channel"].get_indexer([self.driver, self.proxy])
        at_points = centre(store["patches"].values)[:, channels].T  # (layer, point)
        scores = norm.ppf((rankdata(at_points, axis=1) - 0.5) / at_points.shape[1])
        sign = np.sign(np.corrcoef(scores)[0, 1])

        def score(cells, layer):
            values = centre(cells)[:, channels[layer]]
            return np.interp(values, np.sort(at_points[layer]), np.sort(scores[layer]))

        def predict(cells):
            return (score(cells, 0) + sign * score(cells, 1)) / 2

        target = scores[0] + rng.normal(size=scores.shape[1])
        options = {"features": [self.driver, self.proxy]}
        return Sample(
            predict, store.assign(SOM=("point", target)), self.driver, self.proxy, options
        )


CURVED = ["U-shaped", "cosine", "product", "heteroscedastic", "reversed"]


def cases(folder):
    """Return every case by its name."""
    by_name = {
        "linear": Simulated(),
        "linear, 35 clusters": Simulated(clusters=35),
        "linear, 10 clusters": Simulated(clusters=10),
        "linear, read as the patch's mean": Simulated(read=whole),
        "linear, 170 channels": Simulated(channels=170),
        "linear, a fifth of the proxy missing": Simulated(missing="proxy"),
        "linear, four classes": Simulated(classes=True),
        "linear, four classes read as shares": Simulated(classes=True, read=whole),
        "linear, four classes, 35 clusters": Simulated(classes=True, clusters=35),
        "skewed": Simulated("skewed"),
    }
    for tie in CURVED:
        by_name[tie] = Simulated(tie)
        by_name[f"{tie}, a table"] = Simulated(tie, window=1)
        by_name[f"{tie}, a table of 4,000 points"] = Simulated(tie, window=1, points=4000)
        by_name[f"{tie}, 170 channels"] = Simulated(tie, channels=170)
        by_name[f"{tie}, a fifth of the proxy missing"] = Simulated(tie, missing="proxy")
        by_name[f"{tie}, four classes"] = Simulated(tie, classes=True)
        by_name[f"{tie}, a group of two proxies"] = Simulated(tie, grouped=True)
    by_name["U-shaped, 35 clusters"] = Simulated("U-shaped", clusters=35)
    by_name["U-shaped, read as the patch's mean"] = Simulated("U-shaped", read=whole)
    for tie in ["linear", "U-shaped"]:
        name = f"{tie}, a fifth of the driver missing, scored where it is known"
        by_name[name] = Simulated(tie, missing="driver", scored_in_gaps=False)
    # Not a null: where the driver is missing, only the proxy tells of it.
    by_name["linear, a fifth of the driver missing, scored everywhere"] = Simulated(
        missing="driver"
    )

    if folder.is_dir():
        pairs = "twi sagawi", "slope slfactor", "elevation valdepth", "ECa sagawi", "twi flowaccu"
        for pair in (*pairs, "NDVI SAVI"):
            driver, proxy = pair.split()
            by_name[f"Vindum, {driver} and {proxy}"] = Real(folder, driver, proxy)
    return by_name


def called_important(case, method, samples, seed=0):
    """Return the shares of samples in which the driver's and the proxy's intervals lie above 0."""
    rng = np.random.default_rng(seed)
    is_above_zero = []
    for number in range(samples):
        with warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning):
            sample = case.draw(rng)
            result = pi.importance(
                sample.model, sample.store, method(seed=number), progress=False, **sample.options
            )
            lower_bounds = pi.summary(result, ci=0.95)["ci_low"]
        is_above_zero.append(lower_bounds[[sample.driver, sample.proxy]] > 0)
    return np.mean(is_above_zero, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--cases", nargs="*", default=[""], metavar="WORD")
    parser.add_argument("--vindum", type=Path, default=VINDUM)
    options = parser.parse_args()
    print_header("case", "proxy, `Permutation`", "proxy, `Conditional`", "driver, `Conditional`")
    for name, case in cases(options.vindum).items():
        if any(word in name for word in options.cases):
            seed = zlib.crc32(name.encode())
            driver, proxy = called_important(case, pi.Conditional, options.samples, seed)
            _, plain = called_important(case, pi.Permutation, max(options.samples // 4, 1), seed)
            print_row(name, f"{plain:.0%}", f"{proxy:.1%}", f"{driver:.0%}")


if __name__ == "__main__":
    main()
