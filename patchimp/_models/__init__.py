"""Inputs, models, and the routes that predict with them."""

from patchimp._models.inputs import Inputs
from patchimp._models.model import Model

__all__ = ["Inputs", "Model"]
