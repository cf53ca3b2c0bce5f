"""What is known of a wrapped model. `network.Network` is the way in."""
