"""The tools that a run can name without a file. Their text goes into the sandbox, as a researcher's own does."""
