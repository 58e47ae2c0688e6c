"""Python functions as tools: read from a file, described to the model, and called in the sandbox."""
