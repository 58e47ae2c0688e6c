"""The environment's side of groups of episodes: it begins them, and answers each turn."""
