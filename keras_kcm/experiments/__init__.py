"""What the command line runs. Only `kcm.compare` and `kcm.Verdict` are public Python API."""
