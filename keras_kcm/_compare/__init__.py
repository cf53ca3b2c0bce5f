"""The search for the best learning rule: candidates, the sweep over them, and the verdict."""
