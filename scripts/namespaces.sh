# Sourced by the cluster scripts. Makes two hosts, host0 and host1, as network namespaces joined by one link.
# At exit it ends whatever runs in them, and removes them and $work.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
python=$(realpath -s "${1:-$repo/.venv/bin/python}")
work=$(mktemp -d)
spaces=("shardwise$$a" "shardwise$$b")
clean_up() {
    for space in "${spaces[@]}"; do
        ip netns pids "$space" | xargs -r kill -KILL 2>/dev/null || true
        ip netns delete "$space" || true
    done
    rm -rf "$work"
}
trap clean_up EXIT
cd "$work"

printf '127.0.0.1 localhost\n192.0.2.1 host0\n192.0.2.2 host1\n' >etc_hosts
for space in "${spaces[@]}"; do ip netns add "$space"; done
ip link add link0 netns "${spaces[0]}" type veth peer name link0 netns "${spaces[1]}"
for node in 0 1; do
    ip -n "${spaces[node]}" address add "192.0.2.$((node + 1))/24" dev link0
    ip -n "${spaces[node]}" link set lo up
    ip -n "${spaces[node]}" link set link0 up
done

# on NODE COMMAND...: run it on that host, which has its own name, /etc/hosts and /run.
on() {
    ip netns exec "${spaces[$1]}" unshare --uts sh -c \
        'hostname "$0" && mount --bind etc_hosts /etc/hosts && mount -t tmpfs none /run && exec "$@"' "host$1" "${@:2}"
}

# expect COUNT PATTERN: so many lines of the file `log` must match.
expect() {
    [ "$(grep -c -E "$2" log)" = "$1" ] || { cat log; echo "FAILED: expected $1 line(s) with: $2"; exit 1; }
}

# await COUNT PATTERN: wait until they do.
await() {
    for _ in $(seq 1200); do [ "$(grep -c -E "$2" log)" -ge "$1" ] && return || sleep 0.1; done
    expect "$@"
}

# pids_of NODE PATTERN: the processes on that host whose command line matches.
pids_of() {
    for pid in $(ip netns pids "${spaces[$1]}"); do
        if grep -q -a -s -E "$2" "/proc/$pid/cmdline"; then echo "$pid"; fi
    done
}
