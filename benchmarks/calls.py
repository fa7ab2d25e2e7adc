"""Count calls into frameworks on the network routes: ``python -m benchmarks.calls [CASE ...]``.

Threads queue for the GIL after each call, so the fewer there are for a second of work, the more
cores a run can use. Each case runs twice on one core: as it is, for its CPU time, and with a
counter written into all of patchimp's source. That counts every function, method and property of
NumPy, pandas and the frameworks, every operator and index on their arrays, and each step of a loop
over one, so views and reshapes count. Reading a size (`len`, `shape`) does not. Set-up is what a
run does only once: reading the network, checking it and scoring the predictions.
"""

import argparse
import ast
import builtins
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from unittest import mock

MOST = 2_500
# A quarter of the timed CNNs, whose blocks are then as small as they would be on many cores.
POINTS = {"lean": 128, "mid": 500, "few": 2_500, "transformer": 700}
FRAMEWORKS = "torch", "keras", "onnx"
LIBRARIES = {"numpy", "pandas", "torch", "keras", "jax", "jaxlib", "tensorflow", "onnxruntime"}


class Counter:
    """Each method hands back what it was given, and counts it if a library has work to do."""

    calls = 0

    def _is_theirs(self, owner):
        return str(getattr(owner, "__module__", None)).partition(".")[0] in LIBRARIES

    def value(self, value):
        self.calls += self._is_theirs(type(value))
        return value

    def function(self, function):
        if function is abs:
            return lambda value: abs(self.value(value))
        owners = function, type(function), type(getattr(function, "__self__", None))
        self.calls += any(map(self._is_theirs, owners))
        return function

    def owner(self, value, name):
        is_property = isinstance(getattr(type(value), name, None), property) or name == "T"
        return self.value(value) if is_property else value

    def loop(self, values):
        is_array = self._is_theirs(type(values)) and hasattr(values, "shape")
        self.calls += len(values) if is_array else 0
        return values


class Counting(ast.NodeTransformer):
    """Passes whatever could be a library's through the `Counter` called ``_counter``."""

    def _through(self, method, node, *more):
        function = ast.Attribute(ast.Name("_counter", ast.Load()), method, ast.Load())
        return ast.Call(function, [node, *map(ast.Constant, more)], [])

    def visit(self, node):
        node = self.generic_visit(node)
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
            return self._through("value", node)
        if isinstance(node, ast.Call):
            node.func = self._through("function", node.func)
        elif isinstance(node, ast.Subscript | ast.AugAssign):
            node.value = self._through("value", node.value)
        elif isinstance(node, ast.Attribute):
            node.value = self._through("owner", node.value, node.attr)
        elif isinstance(node, ast.For | ast.comprehension):
            node.iter = self._through("loop", node.iter)
        return node

    def visit_source(self, source):
        return ast.fix_missing_locations(self.visit(ast.parse(source)))


class CountingImports:
    class Loader(SourceFileLoader):
        def get_code(self, name):
            return compile(Counting().visit_source(self.get_source(name)), self.path, "exec")

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name.startswith("patchimp.") else None
        if spec:
            spec.loader = cls.Loader(name, spec.origin)
        return spec


def run(framework, cases, counting):
    """For each case, the calls or the CPU seconds: in its blocks, and in the whole run."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ.setdefault("KERAS_BACKEND", "jax")
    builtins._counter = counter = Counter()
    sys.meta_path[:0] = [CountingImports] * counting
    meter = (lambda: counter.calls) if counting else time.process_time
    with tempfile.TemporaryDirectory() as folder:
        return [_metered(meter, *_case(case, framework, Path(folder, case))) for case in cases]


def _case(name, framework, path):
    from benchmarks import architectures as nets
    from benchmarks.networks import Job, exported

    if design := nets.DESIGNS.get(name):
        shape = design.channels, design.windows
        builders = partial(nets.TwoWindows, design), partial(nets.two_windows_in_keras, design)
    else:
        shape = 45, (12,)
        builders = partial(nets.Attention, 45), partial(nets.attention_in_keras, 45)
    if framework == "keras":
        return Job.of(POINTS[name], *shape, 1, "channels_last"), builders[1]()
    job, net = Job.of(POINTS[name], *shape, 1), nets.built(builders[0])
    return job, exported(net, job, path.with_suffix(".onnx")) if framework == "onnx" else net


def _metered(meter, job, predictor):
    import dask

    from benchmarks.timing import import_everything
    from patchimp._routes.runner import Runner

    predict, blocks = Runner.predict, []

    def metered(*arguments):
        start, found = meter(), predict(*arguments)
        blocks.append(meter() - start)
        return found

    import_everything()
    start = meter()
    with (
        mock.patch.object(Runner, "predict", metered),
        dask.config.set(scheduler="synchronous"),
        warnings.catch_warnings(action="ignore"),  # that random weights have no skill
    ):
        _, result = job.run(predictor, job.patches[:, 0, 0, 0], accelerate="always")
    assert result["route"].item() == "first_layer"
    return sum(blocks), meter() - start


def main():
    from benchmarks.timing import print_header, print_row

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join([*POINTS, *FRAMEWORKS]))
    names = parser.parse_args().names
    if unknown := {*names} - {*POINTS, *FRAMEWORKS}:
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    cases, frameworks = ([n for n in own if n in names] or [*own] for own in (POINTS, FRAMEWORKS))
    print_header("case", "calls", "CPU (s)", "calls a second", "at most", "calls in set-up")
    rates = []
    for framework in frameworks:
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as process:
            counts, times = process.map(partial(run, framework, cases), (True, False))
        for case, (calls, total), (seconds, _) in zip(cases, counts, times, strict=True):
            rates.append(round(calls / seconds))
            figures = (f"{n:,}" for n in (calls, round(seconds, 1), rates[-1], MOST, total - calls))
            print_row(f"{case}, {framework}", *figures)
    if max(rates) > MOST:
        sys.exit("A route makes too many calls.")


if __name__ == "__main__":
    main()
