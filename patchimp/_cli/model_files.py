"""Load what a job's ``load`` names: a model file, or a function that builds the model."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType

import cloudpickle

from patchimp._core.errors import PatchimpError, require, unknown
from patchimp._models.adapters.base import Predictor


def load_predictor(load: str, job_folder: Path, trust: bool) -> Predictor:
    """Load a model from its file, or by calling the function that ``script.py:name`` names.

    ``trust`` allows a kind of file that can run code.
    """
    if ".py:" in load:
        path, function_name = _script_and_function(load, job_folder)
        with _explained_failure(path), _as_script_module(path, job_folder) as module:
            return _function_of(module, function_name, path)()
    path = _existing_file(load, job_folder)
    loader = _LOADERS.get(path.suffix.lower())
    if loader is None:
        raise PatchimpError(
            f"Cannot load {load!r}. Name a file that ends in {', '.join(_LOADERS)}, or a "
            "function that builds the model, as in 'my_net.py:build'."
        )
    with _explained_failure(path):
        return loader(path, trust)


def load_function(load: str, job_folder: Path) -> Callable[..., object]:
    """Load the function that ``script.py:name`` names, from a job file in this folder."""
    path, function_name = _script_and_function(load, job_folder)
    with _explained_failure(path), _as_script_module(path, job_folder) as module:
        return _function_of(module, function_name, path)


def _script_and_function(load: str, job_folder: Path) -> tuple[Path, str]:
    """Split ``script.py:name`` into the script's path and the function's name."""
    script, _, function_name = load.rpartition(":")
    return _existing_file(script, job_folder), function_name


def _existing_file(name: str, job_folder: Path) -> Path:
    """Return the path of a file named relative to the job file's ``job_folder``, if it exists."""
    path = job_folder / Path(name).expanduser()
    if not path.is_file():
        raise PatchimpError(f"There is no file {path}. Paths are relative to the job file.")
    return path


@contextmanager
def _explained_failure(path: Path) -> Iterator[None]:
    """Reword any error in loading a file, with the line at which it arose if that is a script."""
    try:
        yield
    except PatchimpError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines_in_file = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f" at line {lines_in_file[-1]}" if lines_in_file else ""
        raise PatchimpError(
            f"Loading {path} failed{where}: {type(error).__name__}: {error}"
        ) from error


@contextmanager
def _as_script_module(path: Path, job_folder: Path) -> Iterator[ModuleType]:
    """Import a script, and stay in the job's folder, where its own paths are likely to start."""
    sys.path.insert(0, str(path.parent))
    earlier_modules = set(sys.modules)
    module_name = f"{path.stem}_job" if path.stem in earlier_modules else path.stem
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    with chdir(job_folder):
        spec.loader.exec_module(module)
        yield module

    # Workers cannot import the script or its neighbours, so their code travels with the model.
    cloudpickle.register_pickle_by_value(module)
    for imported_name in set(sys.modules) - earlier_modules:
        path_beside_script = path.parent / imported_name.partition(".")[0]
        if (
            path_beside_script.with_suffix(".py").is_file()
            or (path_beside_script / "__init__.py").is_file()
        ):
            cloudpickle.register_pickle_by_value(sys.modules[imported_name])


def _function_of(module: ModuleType, function_name: str, path: Path) -> Callable[..., object]:
    """Return a function of the script at ``path``, or list those that it has."""
    callables_by_name = {name: member for name, member in vars(module).items() if callable(member)}
    if function_name not in callables_by_name:
        raise unknown(f"function in {path.name}:", function_name, callables_by_name)
    return callables_by_name[function_name]


def _check_trusted(path: Path, trust: bool, why: str) -> None:
    """Refuse a file that can run code, for the reason ``why``, unless the user trusts it."""
    if not trust:
        raise PatchimpError(
            f"Loading {path.name} can run code, as {why}. If you trust its source, add "
            "`trust = true` to its model in the job."
        )


def _load_exported_program(path: Path, trust: bool) -> Predictor:
    """Load a PyTorch .pt2 file, if the user trusts it to run code."""
    _check_trusted(path, trust, "PyTorch unpickles part of it")
    return require("torch", extra="torch", purpose="A .pt2 file").export.load(path)


def _load_keras(path: Path, trust: bool) -> Predictor:
    """Load a .keras file. One that holds Python code is refused unless the user trusts it."""
    keras = require("keras", extra="keras", purpose="A .keras file")
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=not trust)
    except ValueError as error:
        if "safe_mode" in str(error):
            _check_trusted(path, trust, "it holds a Python function")
        raise


def _load_skops(path: Path, trust: bool) -> Predictor:
    """Load a .skops file. One with unvetted types is refused unless the user trusts it."""
    skops = require("skops.io", extra="skops", purpose="A .skops file")
    unvetted_types = skops.get_untrusted_types(file=path)
    if unvetted_types:
        _check_trusted(path, trust, f"skops does not vouch for {', '.join(unvetted_types)}")
    return skops.load(path, trusted=unvetted_types)


def _load_pickle(path: Path, trust: bool) -> Predictor:
    """Load a pickled model, if the user trusts it to run code."""
    _check_trusted(path, trust, "it is a pickle")
    return require("joblib", extra="skops", purpose="A pickled model").load(path)


_LOADERS: dict[str, Callable[[Path, bool], Predictor]] = {
    ".onnx": lambda path, trust: path,  # which its adapter opens
    ".pt2": _load_exported_program,
    ".keras": _load_keras,
    ".skops": _load_skops,
    ".joblib": _load_pickle,
    ".pkl": _load_pickle,
}
