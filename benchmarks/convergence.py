"""How long a sampling estimator takes to come within 15% and 5% of its own limit."""

from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.timing import timed

GOALS = (0.15, 0.05)


class Reached(NamedTuple):
    """What it took a tool to reach the goal."""

    seconds: float  # of one whole call
    effort: float  # such as draws, walks or background rows
    error: float  # the goal, unless the least effort did better or the greatest fell short
    values: np.ndarray  # the mean of the last effort's runs, to compare with another tool's


def relative_error(estimate, limit):
    """Return the root mean square of the error, over that of the limit."""
    return float(np.linalg.norm(estimate - limit) / np.linalg.norm(limit))


def error_among(runs):
    """Return one run's relative error against the limit, from the scatter of independent runs."""
    noise = np.var(runs, axis=0, ddof=1, dtype=float).sum()
    signal = np.square(np.mean(runs, axis=0, dtype=float)).sum() - noise / len(runs)
    return float(np.sqrt(noise / signal)) if signal > 0 else np.inf


def time_to_goal(run, efforts, goal, seeds=2, limit=None):
    """Call ``run(effort, seed)``, which returns the values, at each effort until one is enough.

    The time at the goal is read from the line through the last two efforts, on logarithmic
    scales, so neither tool loses by the spacing of its efforts. If none is enough, the last is
    scaled up as the square of its error. Without a ``limit``, seeds must change all that is random.
    """
    tried = []  # the seconds, the effort and the error of each effort
    for effort in efforts:
        timed_runs = [timed(partial(run, effort, seed)) for seed in range(seeds)]
        times, runs = zip(*timed_runs, strict=True)
        if limit is None:
            error = error_among(runs)
        else:
            error = np.sqrt(np.mean([relative_error(values, limit) ** 2 for values in runs]))
        tried.append((np.median(times), effort, error))
        if error <= goal:
            break
    seconds, effort, error = tried[-1]
    if error > goal:
        seconds, effort = np.multiply([seconds, effort], (error / goal) ** 2)
    elif len(tried) > 1 and error > 0:
        enough, too_little = np.log(tried[-1]), np.log(tried[-2])
        *_, errors_apart = too_little - enough
        share_of_the_way_back = (np.log(goal) - np.log(error)) / errors_apart
        seconds, effort, error = np.exp(enough + share_of_the_way_back * (too_little - enough))
    return Reached(float(seconds), float(effort), float(error), np.mean(runs, axis=0))
