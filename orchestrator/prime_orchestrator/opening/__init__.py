"""From an empty folder to an open run: `init` and `open`."""
