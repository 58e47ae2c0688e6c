"""Sampling a model in this process, to measure it, its problems or its environment."""
