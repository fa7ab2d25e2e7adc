"""A question cut into tasks: spans of rows to predict, and regions of the result to reduce to."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from patchimp._core.arrays import digest
from patchimp._core.resources import check_fits
from patchimp._engine import sizing
from patchimp._engine.checkpoint.recipe import recipe_digest
from patchimp._engine.job import COPIES_AT_PEAK, Cube, Job, Region, Span, Take
from patchimp._inputs.pool import Pool, Tick, pool_of
from patchimp._methods.donors import Donors
from patchimp._methods.question import Question, Read, Total, Variables
from patchimp._methods.result import labelled


class PointJob(Job):
    """A question put to the rows of a store."""

    def __init__(self, question: Question, in_memory: bool = False) -> None:
        study, self.question, self.runners = question.study, question, question.runners
        self.arrays, self.points = study.arrays, study.points
        self.labels = study.store.variables["point"].values
        self.width = self.runners[0].outputs.width
        self.sizes = {"model": len(self.runners), "feature": len(question.names)}
        self.sizes |= {"draw": question.draws, "point": len(self.points), **question.sizes()}
        self.sizes |= dict.fromkeys(question.by_output, self.width)
        if in_memory:
            itemsize = 8 if any(runner.inputs.layout == "table" for runner in self.runners) else 4
            values = len(self.runners) * question.cases * len(self.points) * self.width
            remedy = "Pass out='importance.zarr' to write them to disk as they come."
            check_fits("The predictions", values * itemsize, COPIES_AT_PEAK, remedy)

        self.other_rows = [question.other_rows(model) for model in range(len(self.runners))]
        alike: dict[Any, list[int]] = {}
        for model, runner in enumerate(self.runners):
            alike.setdefault(digest([runner.rows, self.other_rows[model]]), []).append(model)
        # Models that share their rows, and so their donors.
        self.cohorts = list(map(tuple, alike.values()))
        drawn = {own[0]: question.donors(self.runners[own[0]].rows) for own in self.cohorts}
        shared = {model: drawn[own[0]] for own in self.cohorts for model in own}
        self.donors: list[Donors] = [shared[model] for model in sorted(shared)]

    @cached_property
    def variables(self) -> Variables:
        return self.question.variables() | {"by_shortcut": (("model",), float)}

    @property
    def large(self) -> list[str]:
        return [n for n, (dims, _) in self.variables.items() if {"feature", "point"} <= {*dims}]

    def identity(self) -> dict[str, Any]:
        targets, rows = self.question.targets, [runner.rows for runner in self.runners]
        parts = {f"setting/{name}": value for name, value in self.question.settings().items()}
        parts |= {f"recipe/{n}": recipe_digest(own) for n, own in self.question.recipes().items()}
        return parts | {
            "rows": digest(np.sort(self.labels[own]) for own in (*rows, *self.other_rows)),
            "order": digest([self.labels[self.points]]),
            "donors": digest(self.labels[own] for ring in self.donors for own in ring),
            "target": digest(targets.observed[own] for own in (*rows, *self.other_rows)),
            "weights": digest(targets.weights[own] for own in rows),
        }

    def spans(self, workers: int, checkpoints: bool) -> list[Span]:
        question, spans = self.question, []
        cases = range(question.cases)
        for models in self.cohorts:
            rows = range(len(self.donors[models[0]].rows))
            if step := question.cases_at_once:
                spans += [
                    Span((m,), rows, cases[at : at + step]) for m in models for at in cases[::step]
                ]
                continue
            # Donors can lie anywhere, and each must be read with its span.
            reach = len(self.rows_of(Span(models, rows[:256], cases))) / len(rows[:256])
            edges = sizing.span_edges(question, models, reach, workers, checkpoints)
            spans += [Span(models, range(*ends), cases) for ends in pairwise(edges)]
        return spans

    def predictions_in(self, span: Span) -> int:
        of_row = self.question.predictions * len(span.cases) // self.question.cases
        return len(span.models) * len(span.rows) * of_row

    def rows_of(self, span: Span) -> np.ndarray:
        return self._pool(span)[0]

    def _pool(self, span: Span) -> tuple[np.ndarray, np.ndarray]:
        ring, own = self.donors[span.models[0]], slice(span.rows.start, span.rows.stop)
        rows, donors = pool_of(ring.rows[own], ring.donors[:, own])
        return np.concatenate([rows, self.other_rows[span.models[0]]]), donors

    def scored_pool(self, span: Span, take: Take) -> Pool:
        rows = self.donors[span.models[0]].rows[span.rows.start : span.rows.stop]
        return Pool.alone(take(rows), rows, self.labels[rows])

    def predict(self, span: Span, take: Take, tick: Tick) -> Iterator[Cube]:
        rows, donors = self._pool(span)
        own, cases = rows[: len(span.rows)], slice(span.cases.start, span.cases.stop)
        shared = Pool(take(rows), donors, own, self.labels[own], cases)
        for model in span.models:
            runner, pool = self.runners[model], shared.metered(tick)
            if 0 in span.cases:
                runner.check_expected(pool)
            yield (self.processes or self).answer(model, pool)

    def answer(self, model: int, pool: Pool) -> Cube:
        values = self.question.predict(model, pool)
        return Cube(np.ascontiguousarray(values, self.cube_dtype(model)), pool.totals)

    def chunks(self, workers: int) -> dict[str, int]:
        features = sizing.slab_features(self.question, workers)
        return {"model": 1, "feature": min(features, self.sizes["feature"])}

    def needs(self, region: Region, spans: Sequence[Span]) -> tuple[int, list[Span]]:
        model = region["model"].start
        return model, [span for span in spans if model in span.models]

    def reduce(self, region: Region, cases_of: Read, total: Total) -> dict[str, np.ndarray]:
        model = region["model"].start
        rows, order = self.runners[model].rows, np.argsort(self.donors[model].rows)

        def read(cases: slice) -> np.ndarray:
            return cases_of(cases).take(order, axis=1)

        found = {**self.question.reduce(model, region["feature"], read, total)}
        if region["feature"].start == 0:
            found["by_shortcut"] = np.array(total("by_shortcut") / max(total("asked"), 1))
        for name, values in found.items():
            if "point" in (dims := self.variables[name][0]) and len(rows) < len(self.points):
                shape, axis = self.shape(name, region), dims.index("point")
                values = values.reshape(*shape[:axis], len(rows), *shape[axis + 1 :])
                found[name] = np.full(shape, np.nan, values.dtype)
                found[name][(slice(None),) * axis + (np.searchsorted(self.points, rows),)] = values
        return found

    def result(self, values: dict[str, Any]) -> xr.Dataset:
        shares = values.pop("by_shortcut")
        routes = [
            "direct" if isinstance(shares, np.ndarray) and shares[model] < 0.5 else runner.route
            for model, runner in enumerate(self.runners)
        ]
        reduced = {name: xr.Variable(self.variables[name][0], own) for name, own in values.items()}
        return labelled(self.question, reduced, self.donors, routes)
