"""Tables, plots and pages, drawn from saved numbers. Nothing here trains."""
