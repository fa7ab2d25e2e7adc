"""What pushes each prediction up or down, and how is the skill shared?"""

from patchimp._methods.shapley.method import Shapley

__all__ = ["Shapley"]
