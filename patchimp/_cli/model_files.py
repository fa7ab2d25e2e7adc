"""Load what a job's ``load`` names: a model file, or a function that builds the model."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

import cloudpickle

from patchimp._core.errors import PatchimpError, require, unknown


def load_predictor(load: str, folder: Path, trust: bool, call: bool = True) -> Any:
    """Without ``call``, a script's function is itself what is loaded."""
    script, separator, function = load.rpartition(".py:")
    path = folder / Path(f"{script}.py" if separator else load).expanduser()
    if not path.is_file():
        raise PatchimpError(f"There is no file {path}. Paths are relative to the job file.")
    loader = _LOADERS.get(path.suffix.lower())
    if loader is None and not separator:
        raise PatchimpError(
            f"Cannot load {load!r}. Name a file that ends in {', '.join(_LOADERS)}, or a "
            "function that builds the model, as in 'my_net.py:build'."
        )
    try:
        return loader(path, trust) if loader else _built(path, function, folder, call)
    except PatchimpError:
        raise
    except Exception as error:
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f" at line {own[-1].lineno}" if own else ""
        raise PatchimpError(
            f"Loading {path} failed{line}: {type(error).__name__}: {error}"
        ) from error


def _built(path: Path, function: str, folder: Path, call: bool) -> Any:
    """Call a script's function in the job's folder, where its own paths are likely to start."""
    sys.path.insert(0, str(path.parent))
    before = set(sys.modules)
    name = f"{path.stem}_job" if path.stem in before else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with chdir(folder):
        spec.loader.exec_module(module)
        if not callable(getattr(module, function, None)):
            functions = [key for key, value in vars(module).items() if callable(value)]
            raise unknown(f"function in {path.name}:", function, functions)
        built = getattr(module, function)() if call else getattr(module, function)
    # Workers cannot import the script or its neighbours, so their code travels with the model.
    for loaded in {name, *(set(sys.modules) - before)}:
        top = path.parent / loaded.partition(".")[0]
        if loaded == name or top.with_suffix(".py").is_file() or (top / "__init__.py").is_file():
            cloudpickle.register_pickle_by_value(sys.modules[loaded])
    return built


def _check_trusted(path: Path, trust: bool, why: str) -> None:
    if not trust:
        raise PatchimpError(
            f"Loading {path.name} can run code, as {why}. If you trust its source, add "
            "`trust = true` to its model in the job."
        )


def _exported(path: Path, trust: bool) -> Any:
    _check_trusted(path, trust, "PyTorch unpickles part of it")
    return require("torch", "torch", "A .pt2 file").export.load(path)


def _keras(path: Path, trust: bool) -> Any:
    keras = require("keras", "keras", "A .keras file")
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=not trust)
    except ValueError as error:
        _check_trusted(path, trust or "safe_mode" not in str(error), "it holds a Python function")
        raise


def _skops(path: Path, trust: bool) -> Any:
    skops = require("skops.io", "skops", "A .skops file")
    unvetted = skops.get_untrusted_types(file=path)
    _check_trusted(path, trust or not unvetted, f"skops does not vouch for {', '.join(unvetted)}")
    return skops.load(path, trusted=unvetted)


def _pickled(path: Path, trust: bool) -> Any:
    _check_trusted(path, trust, "it is a pickle")
    return require("joblib", "skops", "A pickled model").load(path)


_LOADERS: dict[str, Callable[[Path, bool], Any]] = {
    ".onnx": lambda path, trust: path,
    ".pt2": _exported,
    ".keras": _keras,
    ".skops": _skops,
    ".joblib": _pickled,
    ".pkl": _pickled,
}
