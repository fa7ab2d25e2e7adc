"""What a span gives for a model, and where that is kept until it is reduced."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from patchimp._engine.checkpoint.run_files import RunFiles

Totals: TypeAlias = Mapping[str, Any]  # a pool's: numbers or arrays, which add up over pools
_LENGTH_SIZE = 8  # bytes of the number that says how long an answer's totals are


class PackedCases:
    """Cases that are mostly 0, held without those. A slice of cases gives (case, row, output)."""

    def __init__(self, cases: np.ndarray) -> None:
        """Keep just the non-zero values of (case, row, output) cases, with a mask of bits."""
        self._case_shape = cases.shape[1:]
        by_case = cases.reshape(len(cases), -1)
        is_nonzero = by_case != 0
        self._nonzero_values = by_case[is_nonzero]
        self._nonzero_bits = np.packbits(is_nonzero, axis=1)
        value_counts = np.count_nonzero(is_nonzero, axis=1)  # (case,)
        self._first_value_of_case = np.append(0, value_counts.cumsum())

    def __getitem__(self, wanted: slice) -> np.ndarray:
        """Unpack some cases as (case, row, output)."""
        is_nonzero = np.unpackbits(
            self._nonzero_bits[wanted], axis=1, count=prod(self._case_shape)
        ).view(bool)
        cases = np.zeros(is_nonzero.shape, self._nonzero_values.dtype)
        cases[is_nonzero] = self._nonzero_values[
            self._first_value_of_case[wanted.start] : self._first_value_of_case[wanted.stop]
        ]
        return cases.reshape(-1, *self._case_shape)


class Answer(NamedTuple):
    """What one span gives for one model."""

    cases: np.ndarray | PackedCases  # (case, row, output); packed only if kept in memory
    totals: Totals


class AnswerKey(NamedTuple):
    """Which answer is meant, and its size."""

    model: int
    rows: range  # among the model's own, in the order of their cycle
    cases: range


class Answers(Protocol):
    def read(self, wanted: Mapping[AnswerKey, range]) -> list[np.ndarray]:
        """Return some of the cases of each of these answers, as (case, row, output)."""
        ...

    def totals(self, keys: Sequence[AnswerKey]) -> list[Totals]:
        """Return each answer's named sums over its rows, such as counts of predictions."""
        ...


@dataclass(frozen=True)
class AnswersInMemory:
    answers: Mapping[AnswerKey, Answer]

    def read(self, wanted: Mapping[AnswerKey, range]) -> list[np.ndarray]:
        """Return the ``wanted`` range of cases of each answer, as (case, row, output)."""
        cases_by_answer = []
        for key, cases in wanted.items():
            first = cases.start - key.cases.start
            cases_by_answer.append(self.answers[key].cases[first : first + len(cases)])
        return cases_by_answer

    def totals(self, keys: Sequence[AnswerKey]) -> list[Totals]:
        """Return each answer's named sums over its rows, such as counts of predictions."""
        return [self.answers[key].totals for key in keys]


@dataclass(frozen=True)
class AnswerFiles:
    """Each answer is a checkpoint: its cases, the length of its totals, and those as ``npz``."""

    files: RunFiles
    dtypes: Sequence[np.dtype]  # of each model's cases
    width: int  # the outputs of a case

    def kept(self, keys: Sequence[AnswerKey]) -> set[AnswerKey]:
        """Return those of these answers that have been written whole."""
        whole = self.files.whole_checkpoints(map(_file_name, keys))
        return {key for key in keys if _file_name(key) in whole}

    def write(self, key: AnswerKey, answer: Answer) -> None:
        """Write an answer's cases, and then its totals: named sums over its rows, as an ``npz``."""
        assert isinstance(answer.cases, np.ndarray)
        totals_file = io.BytesIO()
        np.savez(totals_file, **answer.totals)
        totals = totals_file.getvalue()
        content = b"".join([answer.cases.data, len(totals).to_bytes(_LENGTH_SIZE), totals])
        self.files.write_checkpoint(_file_name(key), content)

    def read(self, wanted: Mapping[AnswerKey, range]) -> list[np.ndarray]:
        """Read the ``wanted`` range of cases of each answer, as (case, row, output)."""
        ranges = [
            (_file_name(key), self._offset(key, cases.start), self._offset(key, cases.stop))
            for key, cases in wanted.items()
        ]
        cases_by_answer = []
        for key, content in zip(wanted, self.files.read_checkpoints(ranges), strict=True):
            flat = np.frombuffer(content, self.dtypes[key.model])
            cases_by_answer.append(flat.reshape(-1, len(key.rows), self.width))
        return cases_by_answer

    def totals(self, keys: Sequence[AnswerKey]) -> list[Totals]:
        """Read each answer's named sums over its rows, such as counts of predictions.

        In its file they follow the cases, as a length in bytes and then an ``npz`` of that length.
        """
        length_ranges = []
        for key in keys:
            end_of_cases = self._offset(key, key.cases.stop)
            length_ranges.append((_file_name(key), end_of_cases, end_of_cases + _LENGTH_SIZE))
        lengths = self.files.read_checkpoints(length_ranges)
        totals_ranges = [
            (name, start, start + int.from_bytes(length))
            for (name, _, start), length in zip(length_ranges, lengths, strict=True)
        ]
        contents = self.files.read_checkpoints(totals_ranges)
        return [dict(np.load(io.BytesIO(content))) for content in contents]

    def _offset(self, key: AnswerKey, case: int) -> int:
        """Return the byte at which a case starts in an answer's file."""
        case_bytes = len(key.rows) * self.width * self.dtypes[key.model].itemsize
        return (case - key.cases.start) * case_bytes


def _file_name(key: AnswerKey) -> str:
    """Name an answer's file by its model, its first row and its first case."""
    return f"{key.model}-{key.rows.start}-{key.cases.start}"
