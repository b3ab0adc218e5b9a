#!/usr/bin/env bash
# Reproduce the paper (./run_all.sh --help), or run the checks (./run_all.sh test).
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

extras=notebooks
if [[ ${1:-} == test ]]; then
  extras=notebooks,onnx,words,test
fi

is_recent() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

has_everything() {
  "$1" - "$root/pyproject.toml" "$extras" 2>/dev/null <<'PY'
import sys, tomllib
from importlib.metadata import version
from packaging.requirements import Requirement

project = tomllib.load(open(sys.argv[1], "rb"))["project"]
optional = [r for name in sys.argv[2].split(",") for r in project["optional-dependencies"][name]]
wanted = map(Requirement, project["dependencies"] + optional)
sys.exit(not all(r.specifier.contains(version(r.name), prereleases=True) for r in wanted))
PY
}

for python in python3 python python3.13 python3.12 python3.11 "$root/.venv/bin/python" ""; do
  if is_recent "$python"; then break; fi
done
if [[ -z $python ]]; then
  echo "run_all.sh: Python 3.11 or later is needed. Install it, or use environment.yml." >&2
  exit 2
fi

# Refuse a mistyped option before spending minutes on an install.
if [[ ${1:-} != test ]]; then
  "$python" -P -m gmbm_utils.cli.run_all "$@" --check
  for option in "$@"; do
    case $option in -h | --help | --check) exit 0 ;; esac
  done
fi

if ! has_everything "$python"; then
  if ! has_everything "$root/.venv/bin/python"; then
    echo "Setting up $root/.venv. The first time takes a few minutes."
    "$root/.venv/bin/python" -m pip --version >/dev/null 2>&1 || "$python" -m venv "$root/.venv"
    (cd "$root" && .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$extras]")
  fi
  python=$root/.venv/bin/python
fi

if [[ ${1:-} == test ]]; then
  shift
  cd "$root"
  "$python" -m ruff check
  "$python" -m ruff format --check
  "$python" -m mypy & # it needs one core only, so the tests start beside it
  mypy=$!
  "$python" -c 'from importlinter.cli import lint_imports_command as lint; lint()' --no-cache
  "$python" -m pytest --numprocesses=2 --dist=worksteal "$@"
  wait "$mypy"
  exit
fi
exec "$python" -P -m gmbm_utils.cli.run_all "$@"
