"""Whether the run is moving, and if not, why."""
