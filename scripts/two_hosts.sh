#!/usr/bin/env bash
# One job across two network namespaces, then the same job with the link cut. Needs root and iproute2.
# Usage: scripts/two_hosts.sh [PYTHON]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${1:-.venv/bin/python}
hosts=("shardwise$$a" "shardwise$$b")
logs=$(mktemp -d)
trap 'for host in "${hosts[@]}"; do ip netns delete "$host" || true; done; rm -r "$logs"' EXIT

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add link0 netns "${hosts[0]}" type veth peer name link0 netns "${hosts[1]}"
for node in 0 1; do
    ip -n "${hosts[node]}" address add "192.0.2.$((node + 1))/24" dev link0
    ip -n "${hosts[node]}" link set lo up
    ip -n "${hosts[node]}" link set link0 up
done

start() {
    jobs=()
    for node in 0 1; do
        GLOO_SOCKET_IFNAME=link0 OMP_NUM_THREADS=1 ip netns exec "${hosts[node]}" timeout 180 "$python" -m shardwise run \
            --nproc 2 --nnodes 2 --node-rank "$node" --master-addr 192.0.2.1 --master-port "$1" \
            scripts/two_hosts_job.py "$2" >"$logs/$node" 2>&1 &
        jobs+=($!)
    done
}

echo "2 hosts x 2 ranks, sharded within each host and replicated across them"
start 29500 5
for job in "${jobs[@]}"; do wait "$job" || { cat "$logs"/*; exit 1; }; done
grep -h "differ" "$logs/0"

echo "The link is cut in mid-run, with shardwise.timeout_seconds at 10"
start 29501 1000000
timeout 120 bash -c "until grep -q training '$logs/0'; do sleep 0.2; done"
ip -n "${hosts[0]}" link set link0 down
cut=$SECONDS
for node in 0 1; do
    status=0
    wait "${jobs[node]}" || status=$?
    echo "host $node ended within $((SECONDS - cut)) s, with status $status: $(grep -m1 "RankLostError" "$logs/$node")"
    [ "$status" = 1 ] && grep -q RankLostError "$logs/$node" || { cat "$logs/$node"; exit 1; }
done
