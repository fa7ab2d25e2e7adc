"""Keep cubes and large variables in the folder of a run.

Each cube is one file that appears whole or not at all, so it is its own marker and a task can run
twice. Its values come first, then the length of its totals, and then those as an ``npz`` file.
"""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from patchimp._engine.checkpoint.code import code_digest
from patchimp._engine.checkpoint.result_folder import ResultFolder
from patchimp._engine.job import Cube, Job, Region, Span
from patchimp._engine.keeper import Keeper


class CubeFiles(Keeper):
    def __init__(self, folder: ResultFolder, run: str, job: Job) -> None:
        self.folder, self.files, self.width = folder, folder.run_files(run), job.width
        self.dtypes = list(map(job.cube_dtype, range(len(job.runners))))
        # A function that was edited predicts its cubes again, however like the old one it seems.
        self.codes = [code_digest(runner)[:8] for runner in job.runners]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"folder": None}

    def name(self, model: int, span: Span) -> str:
        return f"{model}-{span.rows.start}-{span.cases.start}-{self.codes[model]}"

    def make_room(self, job: Job, chunks: Mapping[str, int]) -> None:
        for name in job.large:
            dims, dtype = job.variables[name]
            sizes = {dim: job.sizes[dim] for dim in dims}
            self.folder.create_array(name, sizes, [chunks.get(d, sizes[d]) for d in dims], dtype)

    def lacking(self, span: Span) -> tuple[int, ...]:
        whole = self.files.whole_blocks(self.name(model, span) for model in span.models)
        return tuple(model for model in span.models if self.name(model, span) not in whole)

    def keep(self, model: int, span: Span, cube: Cube) -> None:
        np.savez(totals := io.BytesIO(), **cube.totals)
        content = b"".join([cube.values.data, totals.tell().to_bytes(8), totals.getvalue()])
        self.files.write_block(self.name(model, span), content)

    def read(self, model: int, cases: Mapping[Span, range], kept: Mapping[Span, Any]) -> list[Any]:
        ranges = [
            (
                self.name(model, span),
                *(self._offset(model, span, at) for at in (own.start, own.stop)),
            )
            for span, own in cases.items()
        ]
        return [
            np.frombuffer(content, self.dtypes[model]).reshape(-1, len(span.rows), self.width)
            for span, content in zip(cases, self.files.read_blocks(ranges), strict=True)  # type: ignore[arg-type]
        ]

    def totals(self, model: int, kept: Mapping[Span, Any]) -> list[Mapping[str, Any]]:
        ends = {self.name(model, span): self._offset(model, span, span.cases.stop) for span in kept}
        sizes = self.files.read_blocks([(name, end, end + 8) for name, end in ends.items()])
        ranges = [
            (name, end + 8, end + 8 + int.from_bytes(size))
            for (name, end), size in zip(ends.items(), sizes, strict=True)
        ]
        return [dict(np.load(io.BytesIO(content))) for content in self.files.read_blocks(ranges)]

    def put(self, job: Job, region: Region, parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name in parts.keys() & job.large:
            self.files.write_chunk(name, job.place(name, region), parts.pop(name))
        return parts

    def _offset(self, model: int, span: Span, case: int) -> int:
        return (case - span.cases.start) * len(span.rows) * self.width * self.dtypes[model].itemsize
