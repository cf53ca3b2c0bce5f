"""The optimisers of the recipe that Keras lacks."""
