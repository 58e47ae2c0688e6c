"""Whether tokens, proofs and routes are what the published weights give."""
