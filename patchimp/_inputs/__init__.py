"""From rows of a store to the arguments of a model."""
