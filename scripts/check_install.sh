#!/usr/bin/env bash
# Check that a wheel built from the last commit, and an install from its git URL, each run `finetune` outside the checkout.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
commit=$(git -C "$repo" rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

check() {
    local name=$1 requirement=$2
    "${PYTHON:-python3}" -m venv "$name"
    "$name/bin/pip" install --quiet --no-compile "$(grep '^torch==' "$repo/requirements-dev.txt")"
    "$name/bin/pip" install --quiet --no-compile "$requirement"
    "$name/bin/python" source/examples/demo_data.py data
    "$name/bin/shardwise" finetune --model "${MODEL:-distilbert/distilgpt2}" --data data/train.jsonl \
        --config source/examples/demo_config.json --nproc 2 --batch-size 1 --max-steps 2 --output "$name-output"
    "$name/bin/python" - "$name-output" <<'PYTHON'
import json, sys, shardwise, transformers
assert shardwise.__file__.startswith(sys.prefix), shardwise.__file__
metrics = json.load(open(f"{sys.argv[1]}/metrics.json"))
assert (metrics["steps"], metrics["skipped_steps"]) == (2, 0), metrics
print(transformers.pipeline("text-generation", sys.argv[1])("A class", max_new_tokens=5))
PYTHON
    echo "ok: $name"
}

mkdir source
git -C "$repo" archive "$commit" | tar -x -C source
"${PYTHON:-python3}" -m venv builder
builder/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
check wheel "$(echo dist/*.whl)[hf]"
check git "shardwise[hf] @ git+file://localhost$repo@$commit"  # older pips refuse a URL with no host
