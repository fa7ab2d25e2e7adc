"""One module for each question. CONTRIBUTING.md shows how to add one."""

from patchimp._methods.conditional import Conditional
from patchimp._methods.context import Context
from patchimp._methods.effects import Effects
from patchimp._methods.interactions import Interactions
from patchimp._methods.method import Method
from patchimp._methods.permutation import Permutation
from patchimp._methods.refit import Refit, Selection
from patchimp._methods.shapley import Shapley

# By the name of its section in a job file.
METHODS: dict[str, type[Method]] = {
    "permutation": Permutation,
    "context": Context,
    "conditional": Conditional,
    "refit": Refit,
    "selection": Selection,
    "shapley": Shapley,
    "effects": Effects,
    "interactions": Interactions,
}
