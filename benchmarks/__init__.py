"""Timings: how long patchimp takes, and how much memory, beside its peers.

    python -m benchmarks.NAME [CASE ...] [--scale 0.1]

`--help` lists a benchmark's cases. Whether the numbers are right is asked in `simulations`.

    applicability      what the area of applicability adds to a map
    batch              whole `patchimp run` commands on large stores
    conditional        `Conditional` beside `Permutation` and hidimstat
    effects            `Effects` and partial dependence beside PyALE and scikit-learn
    extraction         cutting patches, beside rioxarray and rasterio
    interactions       `Interactions` beside a tuned loop
    interfaces         every method by the API, the command line and a cluster
    intervals          `summary` of a large result
    map_change         a map of change, beside shap and Captum
    map_reports        tables, plots and GeoTIFFs of a large map
    maps               a map's memory, and its time beside shap
    network_maps       the default map of a network, beside an earlier release
    networks           permutation importance of networks, beside Captum and tuned loops
    overhead           the time of a call that is spent outside the model
    reading            `from_table` beside pandas
    selection          `Selection` beside scikit-learn's RFECV
    shapley            Shapley values of table models, beside shap and sage-importance
    shapley_networks   Shapley values of networks, beside Captum and shap
    tables             permutation importance of table models, beside scikit-learn
    trees              exact Shapley values of trees and linear models, beside Woodelf

Three modules serve the others:

    architectures      the networks that are timed
    convergence        the time that a sampling estimator needs to come near its limit
    timing             the command line, the clock and the printing of tables
"""
