"""Inputs, models, and the routes that predict with them."""
