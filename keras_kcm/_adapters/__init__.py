"""Any model as a function, and its labels and outputs, for the parts that measure models."""
