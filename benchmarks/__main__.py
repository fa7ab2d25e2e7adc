"""Time patchimp beside its peers, and check that their answers agree.

    python -m benchmarks [CASE ...] [--scale 0.1] [--device cuda]

Each case runs in a new process, so that none gains from what another has compiled or loaded.
"""

import argparse
import importlib
import inspect
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.timing import print_header, print_row

CASES = {
    "networks": "wide lean mid few mlp lean_keras lean_onnx plain_stack attention dilated",
    "tables": "forest_wide forest_long xgboost lightgbm histogram_boosting logistic_large "
    "logistic_small extra_trees gradient_boosting perceptron transformed_target bagged voting "
    "catboost quantile_forest support_vectors components formula",
    "effects": "effects_wide effects_long effects_lean partial_dependence",
}
MODULE_OF = {case: module for module, cases in CASES.items() for case in cases.split()}


def run(name, scale, device):
    case = getattr(importlib.import_module(f"benchmarks.{MODULE_OF[name]}"), name)
    if not device:
        return case(scale)
    return case(scale, device) if "device" in inspect.signature(case).parameters else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join([*CASES, *MODULE_OF]))
    parser.add_argument("--scale", type=float, default=1, help="times the number of points")
    parser.add_argument("--device", help="such as cuda; only the PyTorch cases then run")
    options = parser.parse_args()
    names = [name for given in options.cases or CASES for name in CASES.get(given, given).split()]
    if unknown := set(names) - set(MODULE_OF):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")

    times = "peer (s)", "patchimp (s)", "ratio", "target"
    print_header("case", "peer", *times, "route", "difference")
    disagreeing = []
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            race = process.submit(run, name, options.scale, options.device).result()
        if race is None:
            continue
        seconds = f"{race.peer_seconds:.3g}", f"{race.seconds:.3g}"
        ratios = f"{race.peer_seconds / race.seconds:.1f}x", f"{race.target}x"
        print_row(race.case, race.peer, *seconds, *ratios, race.route, f"{race.difference:.0e}")
        disagreeing += [] if race.difference <= race.tolerance else [name]
    if disagreeing:
        sys.exit(f"The answers differ from the peer's in: {', '.join(disagreeing)}")


if __name__ == "__main__":
    from benchmarks import __main__ as importable  # a new process finds `run` by this name

    importable.main()
