"""Run a job on dask, to memory or to a folder from which it can resume."""
