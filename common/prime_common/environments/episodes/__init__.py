"""Episodes: the model and an environment take turns, and the end is rewarded. The unit is tokens, never text."""
