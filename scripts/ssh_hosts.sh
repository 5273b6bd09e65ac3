#!/usr/bin/env bash
# Jobs started over a real sshd on two network namespaces. Needs root, iproute2 and OpenSSH's client and server.
# Usage: scripts/ssh_hosts.sh [PYTHON]
source "$(dirname "$0")/namespaces.sh"

for key in user host; do ssh-keygen -q -t ed25519 -N "" -f "$key"; done
printf '%s\n' "HostKey $work/host" "AuthorizedKeysFile $work/user.pub" "StrictModes no" "PidFile none" >sshd_config
printf '%s\n' "IdentityFile $work/user" "UserKnownHostsFile $work/known_hosts" "StrictHostKeyChecking no" >ssh_config
for node in 0 1; do on "$node" sh -c "mkdir /run/sshd && /usr/sbin/sshd -f $work/sshd_config"; done
printf 'host0 slots=2\nhost1 slots=3\n' >hostfile
echo OMP_NUM_THREADS=1 >.deepspeed_env
cluster=(--hostfile hostfile --launcher_args "-F ssh_config")
job=("$repo/scripts/restart_job.py")

shardwise() { on 0 timeout --foreground 400 "$python" -m shardwise "$@" >log 2>&1; }

expect_status() {
    local status=0
    wait "$1" || status=$?
    [ "$status" = "$2" ] || { cat log; echo "FAILED: exit status $status, not $2"; exit 1; }
}

expect_no_process() {
    local since=$SECONDS
    until [ -z "$(pids_of 0 '\-m.shardwise'; pids_of 1 '\-m.shardwise')" ]; do
        ((SECONDS - since < 15)) || { cat log; echo "FAILED: processes are left"; exit 1; }
        sleep 0.2
    done
    echo "  ended within $((SECONDS - event + 1)) s, and no process is left"
}

start_training() {
    : >log
    shardwise run "${cluster[@]}" --nproc 1 "${@:3}" "${job[@]}" "$1" "$2" &
    await 2 resumes
    until [ -f "$1/latest" ]; do sleep 0.05; done
    event=$SECONDS
}

echo "A host whose key is unknown is refused, and the other does not wait for it"
echo "host0 $(cat host.pub)" >known_hosts
event=$SECONDS
shardwise run "${cluster[@]}" "${job[@]}" never 1 &
expect_status $! 255
expect 1 "Host key verification failed"
expect_no_process
echo "host1 $(cat host.pub)" >>known_hosts

echo "A shell script's deepspeed command trains on 2 hosts x 2 ranks"
echo 'deepspeed "$@"' >train.sh
shardwise alias bash train.sh "${cluster[@]}" --exclude host1:0 --no_local_rank "$repo/scripts/two_hosts_job.py" 5 &
expect_status $! 0
echo "  $(grep differ log)"

echo "A rank is killed"
start_training killed 1000000
kill -KILL $(pids_of 1 launch.rank)
wait $! && { echo "FAILED: the job reports success"; exit 1; }
expect 1 "rank 1 was killed by signal 9"
expect_no_process

for signal in INT KILL; do
    echo "The launcher gets SIG$signal"
    start_training "$signal" 1000000
    kill "-$signal" "$(ps -o ppid= -p "$(pids_of 0 '^ssh.*host1')" | tr -d ' ')"
    expect_status $! $((128 + $(kill -l "$signal")))
    expect_no_process
done

echo "With --max-restarts, a rank is killed on each host in turn"
start_training unbroken 150
expect_status $! 0
grep "ends with" log | sort >expected
start_training broken 150 --max-restarts 4
kill -KILL $(pids_of 1 launch.rank)
await 4 resumes
kill -KILL $(pids_of 0 launch.rank)
expect_status $! 0
expect 6 resumes
grep "ends with" log | sort | diff expected -
echo "  it ends as the unbroken job does, to the bit"

echo "With --nnodes 1:2, one host disappears and the other finishes alone"
elastic=(run --nnodes 1:2 --max-restarts 2 --rdzv-backend c10d --rdzv-endpoint host0:29400 --rdzv-id elastic)
: >log
for node in 1 0; do
    on "$node" timeout 400 "$python" -m shardwise "${elastic[@]}" --rdzv-conf last_call_timeout=10 \
        "${job[@]}" elastic 300 >>log 2>&1 &
done
await 2 "of 2 resumes"
until [ -f elastic/latest ]; do sleep 0.05; done
kill -KILL $(pids_of 1 '\-m.shardwise')
expect_status $! 0
expect 1 "ends with"
echo "  $(grep -E "rank 0 of 1 resumes at step [1-9]" log)"
echo "all passed"
