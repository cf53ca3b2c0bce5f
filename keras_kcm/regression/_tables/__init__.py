"""From the caller's table to scaled rows and folds."""
