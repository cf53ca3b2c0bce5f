"""What a fit leaves: the function, its deviation, its Keras model and its pickle."""
