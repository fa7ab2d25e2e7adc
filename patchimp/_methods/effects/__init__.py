from patchimp._methods.effects.method import Effects

__all__ = ["Effects"]
