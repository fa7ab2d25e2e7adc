"""How to predict: by calling the model, or by a shortcut that reuses what a swap leaves alone."""
