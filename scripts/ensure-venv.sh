#!/bin/sh
# Usage: scripts/ensure-venv.sh DIRECTORY, from the repository root.
# Create a virtual environment in DIRECTORY, or replace one that is broken or has the wrong Python.
set -eu
venv=$1

get_version() { "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])'; }
is_usable() {
  { PYTHON=$venv/bin/python scripts/find-python.sh && "$venv/bin/pip" --version; } >/dev/null 2>&1
}

# A complete environment keeps its Python version, unless $PYTHON selects another.
if [ -z "${PYTHON:-}" ] && [ -e "$venv/.installed" ] && is_usable; then exit 0; fi

interpreter=$(scripts/find-python.sh)
version=$(get_version "$interpreter")
if is_usable && [ "$(get_version "$venv/bin/python")" = "$version" ]; then exit 0; fi

# The selected interpreter may be inside the environment that is about to be cleared.
interpreter=$("$interpreter" -c 'import os, sys; print(os.path.realpath(sys.executable))')
if [ -e "$venv/pyvenv.cfg" ]; then
  echo "Replacing $venv: it is not a working Python $version environment."
  "$interpreter" -m venv --clear "$venv"
else
  echo "Creating $venv with Python $version."
  "$interpreter" -m venv "$venv"
fi
