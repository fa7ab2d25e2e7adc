"""Run a job on dask: blocks of predictions first, and then their reduction to a result."""
