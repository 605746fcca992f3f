#!/usr/bin/env bash
# Time the workload sequence on a BERT-base training step, from an empty cache and store.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
export TRITON_CACHE_DIR=$scratch/triton TUNEKIT_HOME=$scratch/home

timed() {
    local started=$SECONDS
    "$@"
    echo "== $((SECONDS - started)) s: $*"
}

python "$root/examples/bert.py" record bert.json
timed python -m tunekit tune --workload bert.json --out studies/bert
timed python -m tunekit report studies/bert --out bert.html
# Last, as only this needs a GPU.
TUNEKIT_ON_MISS=error timed python "$root/examples/bert.py" compare
