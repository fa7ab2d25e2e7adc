import shutil
from pathlib import Path

import dask
import pytest

import patchimp as pi
from patchimp._engine.checkpoint.run_files import RunFiles
from tests.reference import driver, field


def contents(folder):
    return {file: file.read_bytes() for file in sorted(Path(folder).rglob("*")) if file.is_file()}


def write_store(out, **options):
    pi.save_store(field(), out, **options)


def write_result(out, **options):
    return pi.importance(driver, field(), out=out, **options)


def write_unfinished(out):
    """A run that stops when its blocks and its first chunk of predictions are written."""
    write_chunk = RunFiles.write_chunk

    def interrupted(*arguments):
        write_chunk(*arguments)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="synchronous"):
        patch.setattr(RunFiles, "write_chunk", interrupted)
        with pytest.raises(KeyboardInterrupt):
            write_result(out)


def first_format(folder):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats" / "1.zip", folder)
    return folder
