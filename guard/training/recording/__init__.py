"""Record: put each step into the run directory."""
