"""Backups, and going on from one that is older than the run."""
