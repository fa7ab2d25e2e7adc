"""Run a job on dask: spans of predictions first, and then their reduction to a result."""
