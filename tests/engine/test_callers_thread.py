"""A plain function is the user's own: it is never copied, or moved to another thread, unasked."""

import logging
import threading
import time

import dask
import pytest
import xarray as xr

import patchimp as pi
from patchimp._engine import monitor
from tests.reference import driver, field


class Recorded:
    """`driver`, which notes the threads that call it, and cannot be sent to another process."""

    def __init__(self):
        self.threads, self.unpicklable = set(), threading.Lock()

    def __call__(self, patches):
        self.threads.add(threading.current_thread())
        return driver(patches)


@pytest.mark.slow
@pytest.mark.parametrize("method", [pi.Permutation(), pi.Shapley(), pi.Conditional(), pi.Effects()])
@pytest.mark.parametrize("to_folder", [False, True])
def test_a_function_is_called_on_the_caller_s_thread(method, to_folder, tmp_path):
    model, store = Recorded(), field(2000).chunk(point=500)
    out = tmp_path / "out" if to_folder else None
    for _ in ("first", "again") if to_folder else ("first",):
        pi.importance(model, store, method, out=out)
    assert model.threads == {threading.current_thread()}


def test_a_scheduler_that_is_named_is_used():
    model, store = Recorded(), field(2000)
    with dask.config.set(scheduler="threads"):
        on_threads = pi.importance(model, store)
    assert model.threads - {threading.current_thread()}
    xr.testing.assert_allclose(on_threads, pi.importance(driver, store))


@pytest.mark.parametrize(
    ("seconds_worth_a_client", "scheduler", "hints"),
    [(0, None, 1), (3600, None, 0), (0, "synchronous", 0)],
)
def test_a_long_run_on_one_core_suggests_a_client_once(
    monkeypatch, caplog, seconds_worth_a_client, scheduler, hints
):
    monkeypatch.setattr(monitor, "_SECONDS_TO_JUDGE_PACE", 0)
    monkeypatch.setattr(monitor, "_SECONDS_WORTH_A_CLIENT", seconds_worth_a_client)
    monkeypatch.setattr(dask.system, "CPU_COUNT", 4)
    monkeypatch.setattr(time, "process_time", time.monotonic)  # exactly one core is busy
    monkeypatch.setattr(monitor, "_ONE_BUSY_CORE", (0.1, 10))
    with caplog.at_level(logging.WARNING, "patchimp"), dask.config.set(scheduler=scheduler):
        pi.importance(driver, field(200))
    assert caplog.text.count("Client():") == hints
