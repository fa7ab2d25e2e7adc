"""A run leaves the process as it found it."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from threadpoolctl import threadpool_info, threadpool_limits

import patchimp as pi
from tests.reference import field


def settings():
    threads = {library["filepath"]: library["num_threads"] for library in threadpool_info()}
    return threads, sys.getswitchinterval(), list(warnings.filters), warnings.showwarning


@pytest.mark.slow
def test_calls_in_turn_and_at_once_leave_every_setting(tmp_path):
    store = field(400)
    table = store["patches"].values[:, :, 2, 2]
    forest = RandomForestRegressor(8, random_state=0).fit(table, store["soc"])

    def run(name):
        return pi.importance(forest, store, out=tmp_path / name, accelerate=False)

    run("imports")
    with threadpool_limits(2), dask.config.set(num_workers=4):
        before = settings()
        run("alone")
        assert settings() == before
        with ThreadPoolExecutor(2) as threads:
            first, second = threads.map(run, "ab")
        assert settings()[:2] == before[:2]
    np.testing.assert_array_equal(first["importance"], second["importance"])
    np.testing.assert_array_equal(first["baseline_prediction"][0], forest.predict(table))
