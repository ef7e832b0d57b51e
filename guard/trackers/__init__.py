"""Write the run to experiment trackers, each through its library's own client."""
