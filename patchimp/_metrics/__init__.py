"""Skill from predictions: NumPy kernels, with no labels and no dask."""
