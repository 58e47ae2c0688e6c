"""What runs inside the sidecar. Its venv has verifiers and not this project, so imports here are relative."""
