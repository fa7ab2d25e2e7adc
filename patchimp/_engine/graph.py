"""Build the dask graph. Tasks hold only a few numbers each; the rest is in the parcel."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from patchimp._core.lazy import is_lazy
from patchimp._engine.parcel import Parcel, run_task
from patchimp._engine.shuffle import Shuffle, Tile


class Graph:
    def __init__(self, parcel: Parcel) -> None:
        self.parcel = parcel
        self.tasks: dict[Any, Any] = {parcel.token: DataNode(parcel.token, parcel)}
        self.weights: dict[Hashable, int] = {}  # each task's share of the progress bar

    def add(self, function: Callable[..., Any], *arguments: Any, weight: int = 0) -> TaskRef:
        """Add ``function(work, tick, *arguments)``."""
        key = self._key(function.__name__)
        self.tasks[key] = Task(key, run_task, function, key, TaskRef(self.parcel.token), *arguments)
        if weight:
            self.weights[key] = weight
        return TaskRef(key)

    def collect(self, results: list[TaskRef]) -> TaskRef:
        """Many results as one list, so that edges grow with their number and not its square."""
        key = self._key("collect")
        self.tasks[key] = Task(key, _as_list, *results)
        return TaskRef(key)

    def tiles(self, array: Any, shuffle: Shuffle, rows: np.ndarray) -> Iterator[tuple[Tile, Any]]:
        """The tiles of an array that hold these rows, each with its values as a task's argument."""
        if not is_lazy(array):
            return (
                (tile, DataNode(None, array[shuffle.span(tile)])) for tile in shuffle.tiles(rows)
            )
        grid = array.rechunk(shuffle.chunks, method="tasks").to_delayed()
        grid = grid.reshape(len(grid), -1)
        self.tasks.update(grid[0, 0].__dask_graph__())
        return ((tile, TaskRef(grid[tile].key)) for tile in shuffle.tiles(rows))

    def _key(self, name: str) -> str:
        return f"{name.strip('_')}-{self.parcel.token[-32:]}-{len(self.tasks)}"


def _as_list(*results: Any) -> list[Any]:
    return list(results)
