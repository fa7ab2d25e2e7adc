"""Folds are scored together, so a single one need not hold both classes."""

import pandas as pd

import patchimp as pi
from tests.report.conftest import binary, make_table


def test_folds_that_each_hold_one_class_have_the_auc_of_them_all():
    table = make_table()
    models = [binary(rows={"present": is_present}) for is_present in (False, True)]
    result = pi.importance(models, table, target="present")
    in_folds = pi.summary(result, ci=0.9)
    whole = pi.summary(pi.importance(binary(), table, target="present"), ci=0.9)
    columns = ["importance", "baseline", "ci_low", "ci_high"]
    pd.testing.assert_frame_equal(in_folds[columns], whole[columns])
    assert pi.compare({"folds": result})["folds"].equals(in_folds["importance"])
