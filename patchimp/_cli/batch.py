"""Turn a job file into a call, and make it on the chosen scheduler."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import patchimp as pi
from patchimp._cli.job_file import CommonKeys, JobFile, ModelSection, read_job
from patchimp._cli.model_files import load_predictor
from patchimp._methods import METHODS

_NOT_MEASURED = ("out", "overwrite", "trust")


def run_job(
    path: Path, overwrite: bool, progress: bool | None, **cluster: Any
) -> tuple[xr.Dataset, str]:
    job, folder = read_job(path, JobFile), path.absolute().parent
    call, out = call_of(job, folder), resolved(job.out, folder)
    with scheduler_of(**cluster):
        overwrite = overwrite or job.overwrite
        return pi.importance(**call, out=out, overwrite=overwrite, progress=progress), out


def estimate_job(path: Path, workers: int | None, **cluster: Any) -> Any:
    call = call_of(read_job(path, JobFile), path.absolute().parent)
    with scheduler_of(workers=None, **cluster):
        estimate = pi.estimate(**call)
    return replace(estimate, workers=workers or estimate.workers)


def call_of(job: CommonKeys, folder: Path) -> dict[str, Any]:
    call = job.given(*_NOT_MEASURED)
    sections = {name: call.pop(name) for name in METHODS if name in call}
    if len(sections) > 1:
        first, second, *_ = sections
        raise pi.PatchimpError(f"A job has [{first}] or [{second}]. Put each in a job of its own.")
    for name, section in sections.items():
        options = {key: _setting(value, folder) for key, value in section.given().items()}
        call["method"] = METHODS[name](**options)
    data = resolved(job.data, folder)
    is_table = Path(data).is_file()
    call["data"] = pi.from_table(data, target=job.target) if is_table else pi.open_store(data)
    call["models"] = {name: _model(own, folder, job.trust) for name, own in job.models.items()}
    return call


def _setting(value: Any, folder: Path) -> Any:
    """A method's setting: an array is a ``.npy`` file, and a function is ``script.py:name``."""
    if isinstance(value, str) and ".py:" in value:
        return load_predictor(value, folder, trust=False, call=False)
    return _array(value, folder) if isinstance(value, str) and value.endswith(".npy") else value


def _model(section: ModelSection, folder: Path, trust: bool) -> pi.Model:
    options = section.given("load", "trust")
    if isinstance(section.inputs, str):
        options["inputs"] = pi.Inputs.load(resolved(section.inputs, folder))
    elif section.inputs is not None:
        options["inputs"] = pi.Inputs(**section.inputs.given())
    if isinstance(section.expected, str):
        options["expected"] = _array(section.expected, folder)
    loaded = load_predictor(section.load, folder, section.given().get("trust", trust))
    return (
        replace(loaded, **options) if isinstance(loaded, pi.Model) else pi.Model(loaded, **options)
    )


def resolved(path: str, folder: Path) -> str:
    return path if "://" in path else str(folder / Path(path).expanduser())


def _array(path: str, folder: Path) -> np.ndarray:
    try:
        return np.load(resolved(path, folder), allow_pickle=False)
    except (OSError, ValueError) as error:
        raise pi.PatchimpError(
            f"Cannot read {path} ({error}). Save the numbers with numpy.save."
        ) from error


@contextmanager
def scheduler_of(
    scheduler: str | None, scheduler_file: str | None, workers: int | None
) -> Iterator[None]:
    if scheduler is None and scheduler_file is None and workers is None:
        yield
        return
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        address = scheduler
        if workers is not None:
            # With no limit of its own, a worker is not paused for holding a large model.
            options = {"memory_limit": None, "dashboard_address": None}
            address = stack.enter_context(
                LocalCluster(
                    threads_per_worker=1,
                    silence_logs=logging.CRITICAL,
                    n_workers=workers,
                    **options,
                )
            )
        try:
            stack.enter_context(Client(address, scheduler_file=scheduler_file, timeout=15))
        except (OSError, ValueError) as error:
            raise pi.PatchimpError(
                f"Cannot reach the dask scheduler ({error}). Check that it is running, and its "
                "address."
            ) from error
        yield
