"""From a model's folder to its weights on their devices."""
