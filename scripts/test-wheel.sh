#!/bin/sh
# Usage: scripts/test-wheel.sh X.Y, from the repository root.
# Build the wheel, install it with all extras and no constraints on Python X.Y, and train once
# outside the checkout.
set -eu
interpreter=$(scripts/find-python.sh "$1")
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
trap 'exit 1' HUP INT TERM
unset PYTHONPATH

"$interpreter" -m venv "$directory/venv"
"$directory/venv/bin/pip" wheel -q --no-deps --wheel-dir "$directory" .
cd "$directory"
venv/bin/pip install -q "$(echo ./archlab-*.whl)[all]"
ARCHLAB_CACHE=cache venv/bin/python -m archlab.train data=reverse size=tiny trainer.max_steps=20 out=run
