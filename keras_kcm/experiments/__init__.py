"""What the command line runs. Nothing here is public Python API."""
