"""Turn a job file into a call, and make it on the chosen scheduler."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

import patchimp as pi
from patchimp._cli.job_file import CommonKeys, JobFile, ModelSection, read_job
from patchimp._cli.model_files import load_function, load_predictor
from patchimp._cli.showing import show_result
from patchimp._methods import METHODS

_KEYS_NOT_PASSED_ON = ("out", "overwrite", "trust")
_ROWS_SHOWN = 30


def run_job(
    path: Path, dry_run: bool, overwrite: bool, progress: bool | None, **cluster: Any
) -> None:
    """Run a job file, or only estimate it. ``cluster`` says where to run it."""
    job, folder = read_job(path, JobFile), path.absolute().parent
    call, out = call_of(job, folder), resolved(job.out, folder)
    if dry_run:
        show_estimate(call, **cluster)
        return
    with scheduler_of(**cluster):
        overwrite = overwrite or job.overwrite
        result = pi.importance(**call, out=out, overwrite=overwrite, progress=progress)
    show_result(result, top=_ROWS_SHOWN)
    click.echo(f"The result is in {out}")


def show_estimate(call: dict[str, Any], workers: int | None, **cluster: Any) -> None:
    """Print the size and time of a run with the arguments ``call``.

    Local ``workers`` are counted, but not started. ``cluster`` may name a dask scheduler.
    """
    with scheduler_of(workers=None, **cluster):
        estimated = pi.estimate(**call)
    click.echo(replace(estimated, workers=workers or estimated.workers))


def call_of(job: CommonKeys, folder: Path) -> dict[str, Any]:
    """Turn a job file in this folder into the arguments that say what to measure."""
    call = job.given(without=_KEYS_NOT_PASSED_ON)
    method_sections = {name: call.pop(name) for name in METHODS if name in call}
    if len(method_sections) > 1:
        first, second, *_ = method_sections
        raise pi.PatchimpError(f"A job has [{first}] or [{second}]. Put each in a job of its own.")
    for name, section in method_sections.items():
        settings = {key: _setting(value, folder) for key, value in section.given().items()}
        call["method"] = METHODS[name](**settings)

    data_path = resolved(job.data, folder)
    if Path(data_path).is_file():
        call["data"] = pi.from_table(data_path, target=job.target)
    else:
        call["data"] = pi.open_store(data_path)
    call["models"] = {
        name: _model(section, folder, job.trust) for name, section in job.models.items()
    }
    return call


def _setting(value: object, folder: Path) -> object:
    """Return a method's setting, loading a function from ``script.py:name`` or a ``.npy`` array."""
    if isinstance(value, str) and ".py:" in value:
        return load_function(value, folder)
    if isinstance(value, str) and value.endswith(".npy"):
        return _load_array(value, folder)
    return value


def _model(section: ModelSection, folder: Path, job_trust: bool) -> pi.Model:
    """Load the model of one section. Its keys override those of a `Model` that a script builds.

    ``job_trust`` allows files that can run code, unless the section says otherwise.
    """
    options = section.given(without=("load", "trust"))
    if isinstance(section.inputs, str):
        options["inputs"] = pi.Inputs.load(resolved(section.inputs, folder))
    elif section.inputs is not None:
        options["inputs"] = pi.Inputs(**section.inputs.given())
    if isinstance(section.expected, str):
        options["expected"] = _load_array(section.expected, folder)
    trust = section.given().get("trust", job_trust)
    loaded = load_predictor(section.load, folder, trust)
    if isinstance(loaded, pi.Model):
        return replace(loaded, **options)
    return pi.Model(loaded, **options)


def resolved(path: str, folder: Path) -> str:
    """Return a URL as it is, and a path as seen from the job file's folder."""
    return path if "://" in path else str(folder / Path(path).expanduser())


def _load_array(path: str, folder: Path) -> np.ndarray:
    """Read a .npy file whose path is relative to the job file's ``folder``."""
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
    """Connect to the cluster that the command names, or start so many local ``workers``."""
    if scheduler is None and scheduler_file is None and workers is None:
        yield
        return
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        address = scheduler
        if workers is not None:
            # With no limit of its own, a worker is not paused for holding a large model.
            local_cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                memory_limit=None,
                dashboard_address=None,
                silence_logs=logging.CRITICAL,
            )
            address = stack.enter_context(local_cluster)
        try:
            stack.enter_context(Client(address, scheduler_file=scheduler_file, timeout=15))
        except (OSError, ValueError) as error:
            raise pi.PatchimpError(
                f"Cannot reach the dask scheduler ({error}). Check that it is running, and its "
                "address."
            ) from error
        yield
