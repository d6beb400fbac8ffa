#!/bin/bash
# core_tests.sh PYTHON [lowest]: runs the core's tests on that Python, in a fresh environment with no gnn or mpi extra.
# With `lowest`, every requirement of the core and the dashboard is held at its lower bound.
set -euo pipefail
python=$(command -v "$1") || { echo "there is no $1; set OLDEST_PYTHON or NEWEST_PYTHON" >&2; exit 2; }
cd "$(dirname "$0")/../.."
export SUBMIT_TEST_DATA=${SUBMIT_TEST_DATA:-$PWD/../shared/data}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$python" -m venv "$scratch/venv"

# A copy, since a build leaves files in its tree.
mkdir "$scratch/source"
tar --create --exclude-vcs --exclude-from <(tr -d / <.gitignore) . | tar --extract --directory "$scratch/source"
cd "$scratch/source"
if [ "${2:-}" = lowest ]; then sed -nE 's/^ +([a-z0-9-]+)>=/\1==/p' setup.cfg; fi >"$scratch/bounds.txt"
"$scratch/venv/bin/pip" install --quiet --constraint "$scratch/bounds.txt" --editable '.[dashboard,test]'
"$scratch/venv/bin/pip" freeze --exclude-editable | xargs

# Left out: whatever needs a cluster, a browser, or a stage of the gnn extra.
mapfile -t left_out < <(grep -rlE '^(import|from) (numpy|playwright)' --include='test_*.py' tests)
"$scratch/venv/bin/pytest" -m 'not cluster' -k 'not (bad_input and prepare or good_before_they_are_damaged)' \
  --ignore=tests/stages --ignore=tests/stored/test_interface.py --ignore=tests/test_gnn_example.py "${left_out[@]/#/--ignore=}"
