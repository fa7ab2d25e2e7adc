"""The report of `Interactions`, in which each pair of features stands as one feature."""
