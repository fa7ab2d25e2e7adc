"""Which layers act together? One pass screens the features, and a second measures the pairs."""

from patchimp._methods.interactions.method import Interactions

__all__ = ["Interactions"]
