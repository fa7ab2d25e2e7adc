"""Turn a job file into a call, and make it on the chosen scheduler."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

import patchimp as pi
from patchimp._cli.job_file import CommonKeys, JobFile, ModelSection, read_job
from patchimp._cli.model_files import load_predictor
from patchimp._cli.showing import show_result
from patchimp._methods import METHODS

_NOT_MEASURED = ("out", "overwrite", "trust")
_ROWS_SHOWN = 30


def run_job(path: Path, dry_run: bool, overwrite: bool, progress: Any, **cluster: Any) -> None:
    job, folder = read_job(path, JobFile), path.absolute().parent
    call, out = call_of(job, folder), resolved(job.out, folder)
    if dry_run:
        show_estimate(pi.estimate, call, **cluster)
        return
    with scheduler_of(**cluster):
        overwrite = overwrite or job.overwrite
        result = pi.importance(**call, out=out, overwrite=overwrite, progress=progress)
    show_result(result, top=_ROWS_SHOWN)
    click.echo(f"The result is in {out}")


def show_estimate(estimate: Callable[..., Any], call: Any, workers: Any, **cluster: Any) -> None:
    """Local workers are counted, but not started."""
    with scheduler_of(workers=None, **cluster):
        found = estimate(**call)
    click.echo(replace(found, workers=workers or found.workers))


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
            local = LocalCluster(
                n_workers=workers, threads_per_worker=1, silence_logs=logging.CRITICAL, **options
            )
            address = stack.enter_context(local)
        try:
            stack.enter_context(Client(address, scheduler_file=scheduler_file, timeout=15))
        except (OSError, ValueError) as error:
            raise pi.PatchimpError(
                f"Cannot reach the dask scheduler ({error}). Check that it is running, and its "
                "address."
            ) from error
        yield
