#!/usr/bin/env bash
# One job on two hosts, each of which resolves its own name to 127.0.1.1, as Debian does. Needs root and iproute2.
# Usage: scripts/loopback_names.sh [PYTHON]
source "$(dirname "$0")/namespaces.sh"

export OMP_NUM_THREADS=1
for node in 0 1; do
    sed "s/^.* host$node\$/127.0.1.1 host$node/" etc_hosts >"hosts$node"
    on "$node" sh -c "mount --bind hosts$node /etc/hosts && exec \"\$@\"" - timeout 120 "$python" -m shardwise run \
        --nproc 1 --nnodes 2 --node-rank "$node" --master-addr host0 "$repo/scripts/two_hosts_job.py" 3 >>log 2>&1 &
done
wait
expect 1 "weights differ"
expect 0 "failed"
grep differ log
