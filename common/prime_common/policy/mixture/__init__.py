"""Mixtures of experts: layers in which a router sends each token through a few of many small networks."""
