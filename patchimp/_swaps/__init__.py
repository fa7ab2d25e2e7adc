"""What is swapped, and with whom: methods, features and donors."""

from patchimp._swaps.donors import Donors, draw_donors, given_donors
from patchimp._swaps.features import Features, arrange_features, one_hot_candidates, one_hot_sets
from patchimp._swaps.methods import Context, Method, Permutation
from patchimp._swaps.places import Footprint, Replacement, ring_numbers

__all__ = [
    "Context",
    "Donors",
    "Features",
    "Footprint",
    "Method",
    "Permutation",
    "Replacement",
    "arrange_features",
    "draw_donors",
    "given_donors",
    "one_hot_candidates",
    "one_hot_sets",
    "ring_numbers",
]
