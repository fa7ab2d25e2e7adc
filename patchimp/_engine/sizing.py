"""How the work is cut up. Sizes never depend on a timing, so that a run repeats to the last bit."""

from itertools import pairwise

import numpy as np

from patchimp._engine.job import Job

_BLOCK_BYTES = 48 << 20  # of a block's inputs, and again of its predictions
_GPU_BLOCK_BYTES = 256 << 20
_SLAB_BYTES = 16 << 20
_FEWEST_ROWS = 8

# Work is counted in bytes of input that pass through a model, a rough stand-in for time.
_WORK_FOR_A_CORE = 1 << 20
_WORK_IN_A_BLOCK = 8 << 30
_WORK_WORTH_BALANCING = 256 << 20
_FEWEST_CHECKPOINTS = 16


def block_edges(
    job: Job, stored_row_bytes: int, workers: int, checkpoints: bool
) -> list[list[int]]:
    """Where each cohort's rows are cut into blocks."""
    edges = []
    for number, cohort in enumerate(job.cohorts):
        runners = [job.entries[model].runner for model in cohort.models]
        size = len(cohort.rows)
        work = size * job.cases * sum(runner.feed.row_bytes for runner in runners)
        row_bytes = max(stored_row_bytes, job.cases * job.outputs * job.dtype.itemsize)
        # Donors that the caller chose can lie anywhere, and each must be read with the block.
        stretch = slice(0, min(size, 256))
        spread = len(job.pool(number, stretch)[0]) / stretch.stop
        if all(runner.adapter.on_gpu for runner in runners):
            count = np.ceil(size * spread * row_bytes / _GPU_BLOCK_BYTES)
        else:
            cores = min(workers, max(1, work // _WORK_FOR_A_CORE))
            balanced = min(4 * cores, work / _WORK_WORTH_BALANCING)
            for_time = min(max(balanced, work / _WORK_IN_A_BLOCK), size / (4 * _FEWEST_ROWS))
            for_memory = size * spread * row_bytes / _BLOCK_BYTES
            count = cores * np.ceil(max(for_time, for_memory, 1) / cores)
            count = min(count, max(np.ceil(for_memory), size // _FEWEST_ROWS))
        if checkpoints:
            count = max(count, min(_FEWEST_CHECKPOINTS, size // _FEWEST_ROWS))
        edges.append(np.linspace(0, size, int(np.clip(count, 1, size)) + 1).astype(int).tolist())
    return edges


def stretches(edges: list[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(edges)]


def slab_features(job: Job, workers: int) -> int:
    """How many features are scored in one task, and stored in one chunk."""
    feature_bytes = job.draws * len(job.points) * job.outputs * job.dtype.itemsize
    for_each_core = max(-(-job.features // workers), _WORK_FOR_A_CORE // feature_bytes)
    return int(np.clip(min(for_each_core, _SLAB_BYTES // feature_bytes), 1, job.features))


def slabs(job: Job, workers: int) -> list[slice]:
    return stretches([*range(0, job.features, slab_features(job, workers)), job.features])
