"""How often does `Conditional` call a mere proxy important, and how often does it find the driver?

    python -m benchmarks.conditional_nulls [--samples N] [--cases WORD ...] [--vindum FOLDER]

The target is the driver plus noise of the same variance. The proxy says nothing more about it, but
the model is the mean of the two. A feature is called important when its default 95% interval lies
above zero. `Permutation` meets the first quarter of the samples. Vindum's patches stay as they are
and only the noise is drawn again; without its folder, those cases are left out.
"""

import argparse
import os
import warnings
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy.stats import norm, rankdata

import patchimp as pi
from benchmarks.timing import print_header, print_row

RHO = 0.9
WINDOW = 3
VINDUM = Path(os.environ.get("PATCHIMP_DATA", Path(__file__).parents[2] / "shared/data"), "vindum")


def centre(cells):
    return cells[..., cells.shape[-2] // 2, cells.shape[-1] // 2]


def whole(cells):
    return cells.mean(axis=(-2, -1))


@dataclass(frozen=True)
class Simulated:
    points: int = 300
    unscored: int = 0
    channels: int = 10
    clusters: int = 0  # which hold half of the variance of each layer and of the noise
    proxy: str = "linear"
    read: object = centre
    missing: str = ""  # the layer that lacks a fifth of its patches

    def draw(self, rng):
        size = self.points + self.unscored
        xy, shape = rng.uniform(0, 10_000, (size, 2)), (size, self.channels + 1, 1, 1)
        levels = rng.normal(size=shape)
        if self.clusters:
            cluster = rng.integers(self.clusters, size=size)
            xy = xy[cluster] + rng.normal(0, 100, (size, 2))
            levels = (levels + rng.normal(size=shape)[cluster]) / np.sqrt(2)
        texture = rng.normal(size=(size, self.channels, WINDOW, WINDOW))
        cells = np.sqrt(0.7) * levels[:, 1:] + np.sqrt(0.3) * texture
        target = self.read(cells[:, 0]) + levels[:, 0, 0, 0]
        names = ["driver", "proxy", *(f"other{n}" for n in range(self.channels - 2))]
        tie = cells[:, 0]
        if self.proxy == "U-shaped":
            tie = (tie**2 - 1) / np.sqrt(2)
            target += self.read(tie - cells[:, 0])
        cells[:, 1] = RHO * tie + np.sqrt(1 - RHO**2) * cells[:, 1]
        if self.missing:
            cells[rng.random(size) < 0.2, names.index(self.missing)] = np.nan
        features = names
        if self.proxy == "skewed":
            cells[:, 1] = np.exp(2 * cells[:, 1])
        elif self.proxy == "classes":
            classes = np.digitize(cells[:, 1:2], [-0.7, 0, 0.7]) == np.arange(4)[:, None, None]
            cells = np.hstack([cells[:, :1], classes, cells[:, 2:]])
            features = ["driver", *["proxy"] * 4, *names[2:]]
            names = ["driver", *(f"proxy_{n}" for n in range(4)), *names[2:]]
        target[self.points :] = np.nan
        store = pi.from_arrays(cells, channels=names, target=target, x=xy[:, 0], y=xy[:, 1])
        return self.predict, store.assign_coords(feature=("channel", features)), "driver", "proxy"

    def predict(self, cells):
        driver, proxy = np.nan_to_num(cells[:, 0]), np.nan_to_num(cells[:, 1])
        if self.proxy == "skewed":
            proxy = np.log(proxy) / 2
        elif self.proxy == "classes":
            proxy = np.tensordot(cells[:, 1:5], [-1.3, -0.3, 0.3, 1.3], (1, 0))
        elif self.proxy == "U-shaped":
            driver = (driver**2 - 1) / np.sqrt(2)
        return self.read(driver + proxy) / 2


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
        at = store.indexes["channel"].get_indexer([self.driver, self.proxy])
        own = centre(store["patches"].values)[:, at]
        scores = norm.ppf((rankdata(own, axis=0) - 0.5) / len(own))
        sign, order = np.sign(np.corrcoef(scores.T)[0, 1]), own.argsort(axis=0)

        def predict(cells):
            driver, proxy = (
                np.interp(centre(cells)[:, at[n]], own[order[:, n], n], scores[order[:, n], n])
                for n in range(2)
            )
            return (driver + sign * proxy) / 2

        target = ("point", scores[:, 0] + rng.normal(size=len(own)))
        return predict, store.assign(SOM=target), self.driver, self.proxy


def cases(folder):
    simulated = {
        "independent points": Simulated(),
        "35 clusters": Simulated(clusters=35),
        "10 clusters": Simulated(clusters=10),
        "the model reads the patch's mean": Simulated(read=whole),
        "a skewed proxy": Simulated(proxy="skewed"),
        "a fifth of the proxy missing": Simulated(missing="proxy"),
        "four classes, read at the centre": Simulated(proxy="classes"),
        "four classes, read as shares": Simulated(proxy="classes", read=whole),
        "four classes, 35 clusters": Simulated(proxy="classes", clusters=35),
        "170 channels": Simulated(channels=170),
        "a U-shaped tie": Simulated(proxy="U-shaped"),
        "a fifth of the driver missing": Simulated(missing="driver"),
    }
    pairs = "twi sagawi", "slope slfactor", "elevation valdepth", "ECa sagawi", "twi flowaccu"
    real = {
        f"Vindum, {driver} and {proxy}": Real(folder, driver, proxy)
        for driver, proxy in map(str.split, (*pairs, "NDVI SAVI"))
    }
    return simulated | (real if folder.is_dir() else {})


def called_important(case, method, samples, seed=0):
    """The shares of samples in which the driver's and the proxy's intervals lie above zero."""
    rng, found = np.random.default_rng(seed), []
    for sample in range(samples):
        with warnings.catch_warnings(action="ignore", category=pi.PatchimpWarning):
            model, store, *names = case.draw(rng)
            asked = method(seed=sample)
            result = pi.importance(model, store, asked, features=names, progress=False)
            found.append(pi.summary(result, ci=0.95)["ci_low"][names] > 0)
    return np.mean(found, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=200)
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
