"""What does a layer add, given the others? docs/methods.md gives the recipe."""

from patchimp._methods.conditional.method import Conditional

__all__ = ["Conditional"]
