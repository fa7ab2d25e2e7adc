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
    path: Path, dry_run: bool, overwrite: bool, progress: bool | None, **scheduler_options: Any
) -> None:
    """Run a job file, or only estimate it. ``scheduler_options`` say where to run it."""
    job, job_folder = read_job(path, JobFile), path.absolute().parent
    arguments, out = call_of(job, job_folder), resolved(job.out, job_folder)
    if dry_run:
        show_estimate(arguments, **scheduler_options)
        return
    with scheduler_of(**scheduler_options):
        overwrite = overwrite or job.overwrite
        result = pi.importance(**arguments, out=out, overwrite=overwrite, progress=progress)
    show_result(result, top=_ROWS_SHOWN)
    click.echo(f"The result is in {out}")


def show_estimate(arguments: dict[str, Any], workers: int | None, **scheduler_options: Any) -> None:
    """Print the size and time of a run with the arguments ``arguments``.

    Local ``workers`` are counted, but not started. ``scheduler_options`` may name a dask scheduler.
    """
    with scheduler_of(workers=None, **scheduler_options):
        estimated = pi.estimate(**arguments)
    click.echo(replace(estimated, workers=workers or estimated.workers))


def call_of(job: CommonKeys, job_folder: Path) -> dict[str, Any]:
    """Turn a job file in this folder into the arguments that say what to measure."""
    arguments = job.given_values(without=_KEYS_NOT_PASSED_ON)
    method_sections = {name: arguments.pop(name) for name in METHODS if name in arguments}
    if len(method_sections) > 1:
        first, second, *_ = method_sections
        raise pi.PatchimpError(f"A job has [{first}] or [{second}]. Put each in a job of its own.")
    for name, section in method_sections.items():
        settings = {
            key: _setting(value, job_folder) for key, value in section.given_values().items()
        }
        arguments["method"] = METHODS[name](**settings)

    data_path = resolved(job.data, job_folder)
    if Path(data_path).is_file():
        arguments["data"] = pi.from_table(data_path, target=job.target)
    else:
        arguments["data"] = pi.open_store(data_path)
    arguments["models"] = {
        name: _model(section, job_folder, job.trust) for name, section in job.models.items()
    }
    return arguments


def _setting(value: object, job_folder: Path) -> object:
    """Return a method's setting, loading a function from ``script.py:name`` or a ``.npy`` array."""
    if isinstance(value, str) and ".py:" in value:
        return load_function(value, job_folder)
    if isinstance(value, str) and value.endswith(".npy"):
        return _load_array(value, job_folder)
    return value


def _model(section: ModelSection, job_folder: Path, job_trust: bool) -> pi.Model:
    """Load the model of one section. Its keys override those of a `Model` that a script builds.

    ``job_trust`` allows files that can run code, unless the section says otherwise.
    """
    model_arguments = section.given_values(without=("load", "trust"))
    if isinstance(section.inputs, str):
        model_arguments["inputs"] = pi.Inputs.load(resolved(section.inputs, job_folder))
    elif section.inputs is not None:
        model_arguments["inputs"] = pi.Inputs(**section.inputs.given_values())
    if isinstance(section.expected, str):
        model_arguments["expected"] = _load_array(section.expected, job_folder)
    trust = section.given_values().get("trust", job_trust)
    loaded = load_predictor(section.load, job_folder, trust)
    if isinstance(loaded, pi.Model):
        return replace(loaded, **model_arguments)
    return pi.Model(loaded, **model_arguments)


def resolved(path: str, job_folder: Path) -> str:
    """Return a URL as it is, and a path as seen from the job file's folder."""
    return path if "://" in path else str(job_folder / Path(path).expanduser())


def _load_array(path: str, job_folder: Path) -> np.ndarray:
    """Read a .npy file whose path is relative to the job file's ``job_folder``."""
    try:
        return np.load(resolved(path, job_folder), allow_pickle=False)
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
