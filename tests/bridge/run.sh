#!/bin/sh
# Runs the bridge's tests on both releases of verifiers, each in a venv of its own. From the project's root.
set -eu
FOLDER=${PRIME_VERIFIERS_FOLDER:-.venv-verifiers}
mkdir -p "$FOLDER"
cp -R tests/bridge/environments/. "$FOLDER"
.venv/bin/prime-trainer env setup --config "$FOLDER/run.toml"
PRIME_VERIFIERS_FOLDER="$(cd "$FOLDER" && pwd)" exec .venv/bin/pytest -m '' tests/bridge tests/e2e/test_verifiers.py "$@"
