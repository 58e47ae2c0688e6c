"""What the HTTP API says, one subject a file."""
