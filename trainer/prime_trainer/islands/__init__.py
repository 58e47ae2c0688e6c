"""Trainers at several sites, which train apart and agree on one model now and then."""
