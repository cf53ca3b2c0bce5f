"""The files of a run: its records, its TensorBoard log, and its replacement."""
