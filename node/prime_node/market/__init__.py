"""Which pool is worth this machine's time: before a stake, and among the stakes that it has."""
