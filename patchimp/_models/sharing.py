"""Find out whether threads can call a model at once: by a trial first, and by checks as it runs."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from patchimp._models.direct import Direct
from patchimp._models.probes import agree, rounding
from patchimp._models.route import Argument

# Two calls at once can ruin a Keras model's weights, or crash an embedded interpreter.
_HARMED_BY_THREADS = frozenset(
    {"keras", "tensorflow", "tflite_runtime", "ai_edge_litert", "rpy2", "juliacall", "matlab"}
)
_FEWEST_ROWS_FOR_A_CHECK = 16  # so that checking adds a sixteenth at most
_ROWS_CHECKED_AT_ONCE = 32


def shares_threads(direct: Direct, arguments: Sequence[Argument], reference: np.ndarray) -> bool:
    """Whether calls from two threads at once leave each other alone."""
    if not _HARMED_BY_THREADS.isdisjoint(sys.modules):
        return False

    def undisturbed(shift: int) -> bool:
        rows = np.roll(np.arange(len(reference)), shift)
        batch = [argument.take(rows, axis=0) for argument in arguments]
        return agree(direct.plain(batch), reference[rows], rounding(reference))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # or quick calls would never overlap
    try:
        with ThreadPoolExecutor(2) as threads:
            return all(list(threads.map(undisturbed, range(8))))
    except Exception:  # it worked alone
        return False
    finally:
        sys.setswitchinterval(interval)


class SpotCheck:
    """Passes calls on, and predicts a row of each again. A trial can miss a race that is rare."""

    def __init__(self, direct: Direct, reference: np.ndarray) -> None:
        self._direct, self._reference = direct, reference
        self._kept: list[tuple[list[Argument], np.ndarray]] = []
        self._unchecked, self._sound = 0, True

    def __call__(self, arguments: Sequence[Argument]) -> np.ndarray:
        self._unchecked += len(arguments[0])
        if self._unchecked < _FEWEST_ROWS_FOR_A_CHECK:
            return self._direct.call(arguments)
        last = [argument.take([-1], axis=0) for argument in arguments]  # before any edit in place
        found = self._direct.call(arguments)
        self._kept.append((last, found[-1].copy()))
        self._unchecked = 0
        if len(self._kept) == _ROWS_CHECKED_AT_ONCE:
            self.passed()
        return found

    def passed(self) -> bool:
        """Whether every row so far has come out the same a second time."""
        if self._kept:
            rows, answers = zip(*self._kept, strict=True)
            again = self._direct.plain([_joined(each) for each in zip(*rows, strict=True)])
            tolerance = rounding(np.concatenate([self._reference, again]))
            self._sound &= agree(again, np.stack(answers), tolerance)
            self._kept = []
        return self._sound


def _joined(rows: Sequence[Argument]) -> Argument:
    frames = [row for row in rows if isinstance(row, pd.DataFrame)]
    return pd.concat(frames, ignore_index=True) if frames else np.concatenate(rows)
