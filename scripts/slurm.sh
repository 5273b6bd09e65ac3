#!/usr/bin/env bash
# Jobs under a real Slurm of two nodes, each a network namespace, and under MPICH.
# Needs root, and Debian's iproute2, munge, slurmctld, slurmd, slurm-client and mpich.
# Usage: scripts/slurm.sh [PYTHON]
source "$(dirname "$0")/namespaces.sh"

export SLURM_CONF=$work/slurm.conf OMP_NUM_THREADS=1
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmctldLogFile=$work/controller.log
SlurmdLogFile=$work/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=host[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES
CONF
echo CgroupPlugin=cgroup/v1 >cgroup.conf # no plugin here uses cgroups, and this one does not look for them
mkdir spool-host{0,1}
chmod 755 "$work"
mungekey --create --keyfile "$work/munge.key"
on 0 munged --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munge.pid" --log-file "$work/munge.log" --seed-file "$work/munge.seed"
on 0 slurmctld
for node in 0 1; do on "$node" slurmd; done

cat >ranks.py <<'PYTHON'
import os, socket, torch, torch.distributed as dist, shardwise
shardwise.init_distributed()
dist.all_reduce(count := torch.ones(1))
os.write(1, f"rank {dist.get_rank()} of {count.item():.0f} on {socket.gethostname()}\n".encode())
PYTHON

check() {
    echo "$1"
    on 0 timeout 120 "${@:4}" >log 2>&1 </dev/null || { cat log; tail -n 5 ./*.log; echo "FAILED"; exit 1; }
    expect "$2" "$3"
}
# batch FLAGS COMMAND: sbatch it, and show its output.
batch=(bash -c 'sbatch --quiet --wait --output batch.txt $0 --wrap "$1" && cat batch.txt')

check "srun: 2 nodes x 2 tasks train one model" 1 "weights differ" \
    srun -N 2 -n 4 "$python" "$repo/scripts/two_hosts_job.py" 5
echo "  $(grep differ log)"
check "srun with PMI, on the second node alone" 2 "rank [01] of 2 on host1" \
    srun --mpi=pmi2 -w host1 -n 2 "$python" ranks.py
check "sbatch -n 4, one process: one rank" 1 "rank 0 of 1 " "${batch[@]}" "-n 4" "$python ranks.py"
check "the same, submitted from inside a step" 1 "rank 0 of 1 " \
    srun -n 2 bash -c '[ "$SLURM_PROCID" = 1 ] || exec "$@"' - "${batch[@]}" "-n 2" "$python ranks.py"
check "sbatch, two steps at once on one node: two jobs" 4 "rank [01] of 2 " \
    "${batch[@]}" "-N 1 -n 4" "for step in 0 1; do srun --exact -n 2 $python ranks.py & done; wait"
check "srun --pty bash, then one command: one rank" 1 "rank 0 of 1 " \
    bash -c "(echo '$python ranks.py; exit'; until grep -q 'rank 0' log; do sleep 1; done) |
        script -qec 'srun -n 2 --pty bash --norc' /dev/null"
check "srun of shardwise run: its ranks, not Slurm's" 4 "rank [0-3] of 4 " \
    srun -N 2 -n 2 sh -c "$python -m shardwise run --nproc 2 --nnodes 2 --node-rank \$SLURM_NODEID \
        --master-addr host0 ranks.py"
check "srun of a Trainer script: 8 samples are shared out" 2 "rank [01] of 2 made 2 updates" \
    srun -N 2 -n 2 "$python" -m shardwise alias "$python" "$repo/scripts/trainer_job.py"
check "MPICH on one machine" 2 "rank [01] of 2 " mpiexec.mpich -n 2 "$python" ranks.py
check "MPICH on two nodes of an allocation" 2 "rank (0 of 2 on host0|1 of 2 on host1)" \
    "${batch[@]}" "-N 2 -n 2" "mpiexec.mpich -n 2 $python ranks.py"
echo "all passed"
