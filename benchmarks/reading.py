"""Time `from_table` on a text file beside `pandas.read_csv`, and check that they read the same.

python -m benchmarks.reading [--scale 0.1]
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import patchimp as pi
from benchmarks.timing import print_row, run_cases, timed
from patchimp._core.columns import column

MOST = 3  # times read_csv's time


def tables(rows):
    """Return each table by its name, and the options with which pandas writes and reads it."""
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(0, 50, (rows, 10))).add_prefix("layer_")
    mixed = pd.DataFrame(
        {
            "id": [f"P{number:06d}" for number in range(rows)],
            "site": rng.choice(["Bjørnø", "Århus, north", "Vindum"], rows),
            "date": (np.datetime64("2015-01-01") + rng.integers(0, 3000, rows)).astype(str),
            "east": rng.uniform(4e5, 6e5, rows).round(2),
            "north": rng.uniform(6e6, 7e6, rows).round(2),
            "count": rng.poisson(20, rows),
            "wet": rng.random(rows) < 0.3,
            "carbon": np.where(rng.random(rows) < 0.1, np.nan, rng.gamma(2, 2, rows).round(3)),
        }
    )
    return {
        "ten columns, four decimals": (numbers.round(4), {}),
        "ten columns, all digits": (numbers, {}),
        "ten columns, whole numbers": (numbers.astype(int), {}),
        "ten columns, decimal commas": (numbers.round(4), {"sep": ";", "decimal": ","}),
        "text, dates, numbers and gaps": (mixed, {}),
    }


def text_files(scale):
    for name, (table, options) in tables(round(100_000 * scale)).items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "points.csv"
            table.to_csv(path, index=False, **options)
            peer_seconds, theirs = timed(partial(pd.read_csv, path, **options), repeats=5)
            seconds, store = timed(partial(pi.from_table, path), repeats=5)
        pd.testing.assert_frame_equal(pd.DataFrame({n: column(store, n) for n in table}), theirs)
        ratio = f"{seconds / peer_seconds:.1f}"
        print_row(name, f"{peer_seconds:.3f}", f"{seconds:.3f}", ratio, f"{MOST} or less")


if __name__ == "__main__":
    columns = "case", "read_csv (s)", "from_table (s)", "times as long", "target"
    run_cases(__doc__, [text_files], columns)
