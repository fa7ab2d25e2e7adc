"""The public functions that check, plan, run and label."""

from patchimp._api.blocks import blocks
from patchimp._api.estimate import estimate
from patchimp._api.groups import propose_groups
from patchimp._api.importance import donors, importance, permutation_importance

__all__ = ["blocks", "donors", "estimate", "importance", "permutation_importance", "propose_groups"]
