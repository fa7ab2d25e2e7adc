"""Where on a map the models apply: the area of applicability of Meyer and Pebesma (2021).

A *trait* is one number that describes a channel in a row, such as its centre or its window's mean.
A row's *position* is its traits, scaled and weighted so that distances between rows have meaning.
"""

from patchimp._maps.applicability.assessor import VARIABLES, Assessor
from patchimp._maps.applicability.plan import ApplicabilityPlan, plan_applicability
from patchimp._maps.applicability.training import TrainingSplits
from patchimp._maps.applicability.weights import Applicability

__all__ = [
    "VARIABLES",
    "Applicability",
    "ApplicabilityPlan",
    "Assessor",
    "TrainingSplits",
    "plan_applicability",
]
