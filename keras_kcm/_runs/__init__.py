"""One training run: its settings, recipe, trainer, folder and devices, and uses of its model."""
