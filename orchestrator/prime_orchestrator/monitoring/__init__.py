"""Gauges, the log of the run's health, and webhooks."""
