from patchimp._methods.refit.refit import Refit

__all__ = ["Refit"]
