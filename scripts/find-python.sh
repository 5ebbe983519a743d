#!/bin/sh
# Usage: scripts/find-python.sh [X.Y], from the repository root.
# Print the path of a working Python interpreter: of version X.Y if given, otherwise $PYTHON if
# set, otherwise of the version in .python-version, otherwise of any version that archlab supports.
set -eu
minimum=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)

# Exit with the path of interpreter $1 if it runs, is supported, and has version $2 (if not empty).
try_interpreter() {
  "$1" -c '
import ensurepip, sys, venv
minimum, required = (tuple(map(int, filter(None, text.split(".")))) for text in sys.argv[1:])
if sys.version_info < minimum or sys.version_info[: len(required)] != required:
    sys.exit(1)
print(sys.executable)' "$minimum" "$2" 2>/dev/null || return 0
  exit 0
}

# pyenv's shims fail if .python-version is not installed, so also search its versions directly.
search_path() {
  pyenv_root=${PYENV_ROOT:-${HOME:-}/.pyenv}
  IFS=:
  for directory in $PATH "$pyenv_root"/versions/*/bin; do
    for interpreter in "$directory"/python3 "$directory"/python3.[1-9][0-9]; do
      case ${interpreter##*/} in
        python3 | python${1:-*}) try_interpreter "$interpreter" "$1" ;;
      esac
    done
  done
}

if [ $# -gt 0 ]; then
  search_path "$1"
  echo "error: found no Python $1 with the venv module. Install it, and add it to PATH." >&2
elif [ -n "${PYTHON:-}" ]; then
  try_interpreter "$PYTHON" ""
  echo "error: PYTHON=$PYTHON is not a working Python $minimum or later with the venv module." >&2
else
  preferred=$(cat .python-version)
  search_path "$preferred"
  search_path ""
  echo "error: found no Python $minimum or later with the venv module." \
    "Install Python $preferred, or run: make PYTHON=/path/to/python" >&2
fi
exit 1
