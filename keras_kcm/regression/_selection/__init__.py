"""What "auto" chooses: the kernel by likelihood, and its rivals on held-out rows."""
