"""Origins and relays."""
