"""Getting a version from relays that may stall or lie."""
