"""Runs an environment that was written for the verifiers library, unmodified, in a sandboxed sidecar."""
