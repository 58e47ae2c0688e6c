"""What a run needs, worked out before anything is downloaded or paid."""
