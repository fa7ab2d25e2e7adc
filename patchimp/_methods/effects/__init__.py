"""Which way does a feature push the prediction, and over what range?"""

from patchimp._methods.effects.method import Effects

__all__ = ["Effects"]
