"""Where cubes and the result's regions are kept: here, in dask's memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from patchimp._engine.job import Cube, Job, Region, Span


class Keeper:
    whole: Mapping[str, np.ndarray] = {}  # the large variables, which tasks fill in place

    def __getstate__(self) -> dict[str, Any]:
        return {}  # so tasks in another process hand their regions back instead

    def make_room(self, job: Job, chunks: Mapping[str, int]) -> None:
        """Before any task runs."""
        self.whole = {n: np.empty(job.shape(n, {}), job.variables[n][1]) for n in job.large}

    def lacking(self, span: Span) -> tuple[int, ...]:
        """The models that have yet to predict a span."""
        return span.models

    def keep(self, model: int, span: Span, cube: Cube) -> Any:
        """What it returns comes back to `read` and `totals`."""
        return cube

    def read(self, model: int, cases: Mapping[Span, range], kept: Mapping[Span, Any]) -> list[Any]:
        """Some cases of each of these spans."""
        return [
            kept[span].values[own.start - span.cases.start : own.stop - span.cases.start]
            for span, own in cases.items()
        ]

    def totals(self, model: int, kept: Mapping[Span, Any]) -> list[Mapping[str, Any]]:
        return [cube.totals for cube in kept.values()]

    def put(self, job: Job, region: Region, parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns those parts of variables that are still to be joined."""
        for name, whole in self.whole.items():
            if name in parts:
                whole[job.place(name, region)] = parts.pop(name)
        return parts
