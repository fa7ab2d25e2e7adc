"""Run the grid of models, swaps and draws on dask, block of points by block."""

from patchimp._engine.checkpoint.result_folder import open_result
from patchimp._engine.checkpoint.run import Checkpoint
from patchimp._engine.in_memory import check_fits_in_memory, run_in_memory
from patchimp._engine.job import Cohort, Entry, Job, Outcome, Outlier
from patchimp._engine.scheduler import Scheduler

__all__ = [
    "Checkpoint",
    "Cohort",
    "Entry",
    "Job",
    "Outcome",
    "Outlier",
    "Scheduler",
    "check_fits_in_memory",
    "open_result",
    "run_in_memory",
]
