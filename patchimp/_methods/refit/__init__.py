"""The methods that fit models again."""

from patchimp._methods.refit.refit import Refit
from patchimp._methods.refit.selection import Selection

__all__ = ["Refit", "Selection"]
