"""Simulations: whether patchimp's numbers are right where the truth is known.

    python -m simulations.NAME

Each is seeded, and `--help` lists its options. Speed and memory are measured in `benchmarks`.

    applicability          whether the dissimilarity index finds a map's worst errors
    conditional_imputers   whether any imputer lets hidimstat pass the ties that `Conditional` does
    conditional_nulls      how often `Conditional` calls a mere proxy important
    coverage               how often the intervals of permutation importance cover the truth
    folds                  whether spatial folds are fair to a regional layer
    map_error              whether a map's stated error is its true one
    refit_nulls            how often `Refit` calls a layer of noise needed
    selection              whether the skill that `Selection` reports is true
    shapley_coverage       whether the standard errors of Shapley values are true
    shapley_folds          whether Shapley values and their intervals are right under folds
    shapley_intervals      how often the intervals of Shapley rankings cover the truth

One module serves the others:

    populations            simulated surveys, and their importance in the whole population
"""
