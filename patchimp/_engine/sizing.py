"""How the work is cut up. Sizes never depend on a timing, so that a run repeats to the last bit."""

from collections.abc import Sequence

import numpy as np

from patchimp._inputs.pool import row_bytes
from patchimp._methods.question import Question

_BLOCK_BYTES = 48 << 20  # of a block's inputs, and again of its predictions
_GPU_BLOCK_BYTES = 256 << 20
_SLAB_BYTES = 16 << 20
_FEWEST_ROWS = 8

# Work is counted in bytes of input that pass through a model, a rough stand-in for time.
_WORK_FOR_A_CORE = 1 << 20
_WORK_IN_A_BLOCK = 8 << 30
_WORK_WORTH_BALANCING = 256 << 20
_FEWEST_CHECKPOINTS = 16
_PREDICTIONS_FOR_A_PROCESS = 100_000


def span_edges(
    question: Question, models: Sequence[int], reach: float, workers: int, checkpoints: bool
) -> list[int]:
    """Where some models' rows are cut into spans, if each row brings ``reach`` rows with it."""
    runners = [question.runners[model] for model in models]
    size = len(runners[0].rows)
    work = size * question.predictions * sum(runner.inputs.row_bytes for runner in runners)
    held = size * max(
        reach * row_bytes(question.study.arrays), question.cases * _output_bytes(question)
    )
    if all(runner.adapter.on_gpu for runner in runners):
        count = np.ceil(held / _GPU_BLOCK_BYTES)
    else:
        cores = min(workers, max(1, work // _WORK_FOR_A_CORE))
        balanced = min(4 * cores, work / _WORK_WORTH_BALANCING)
        for_time = min(max(balanced, work / _WORK_IN_A_BLOCK), size / (4 * _FEWEST_ROWS))
        count = cores * np.ceil(max(for_time, held / _BLOCK_BYTES, 1) / cores)
        count = min(count, max(np.ceil(held / _BLOCK_BYTES), size // _FEWEST_ROWS))
    if checkpoints:
        count = max(count, min(_FEWEST_CHECKPOINTS, size // _FEWEST_ROWS))
    shares = np.linspace(0, 1, int(np.clip(count, 1, size)) + 1)
    for_processes = min(4 * workers, size * question.predictions // _PREDICTIONS_FOR_A_PROCESS)
    takes_turns = not all(runner.adapter.thread_safe for runner in runners)
    if takes_turns and workers > 1 and for_processes > 2 * count:
        # Processes join late, so spans shrink towards the end, where they even out.
        shares = 1 - np.linspace(1, 0, for_processes + 1) ** 2
    return np.unique((shares * size).astype(int)).tolist()


def slab_features(question: Question, workers: int) -> int:
    """How many features are reduced in one task."""
    feature_bytes = question.draws * len(question.study.points) * _output_bytes(question)
    for_each_core = max(-(-len(question.names) // workers), _WORK_FOR_A_CORE // feature_bytes)
    return max(min(for_each_core, _SLAB_BYTES // feature_bytes), 1)


def _output_bytes(question: Question) -> int:
    return question.runners[0].outputs.width * question.dtype.itemsize
