#!/bin/bash
# A two-node Slurm on loopback, from Debian's slurmctld, slurmd, slurm-client and munge. Needs root.
#   slurm.sh start DIR PORT PORT PORT; export SLURM_CONF=DIR/slurm.conf; ...; slurm.sh stop DIR
set -euo pipefail
export PATH=$PATH:/usr/sbin
dir=$2
export SLURM_CONF=$dir/slurm.conf

start() {
    mkdir -p "$dir"/{state,spool-n1,spool-n2}
    (umask 077 && head -c 1024 /dev/urandom > "$dir/munge.key")
    cat > "$SLURM_CONF" <<CONF
ClusterName=loopback
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$1
SlurmUser=root
AuthInfo=socket=$dir/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd-%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeAddr=127.0.0.1 Port=$2 CPUs=2
NodeName=n2 NodeAddr=127.0.0.1 Port=$3 CPUs=2
PartitionName=main Nodes=n1,n2 Default=YES PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2 PreemptMode=OFF
CONF
    munged --force --key-file="$dir/munge.key" --socket="$dir/munge.socket" \
        --pid-file="$dir/munged.pid" --log-file="$dir/munged.log" --seed-file="$dir/munged.seed"
    slurmctld
    slurmd -N n1
    slurmd -N n2
    for _ in $(seq 150); do
        [[ $(sinfo --noheader --partition=main --format="%D %T") == "2 idle" ]] && return
        sleep 0.2
    done
    tail "$dir"/*.log >&2
    return 1
}

stop() {
    if [[ -f $dir/slurmctld.pid ]] && scancel --me; then
        for _ in $(seq 200); do
            [[ -z $(squeue --noheader) ]] && break
            sleep 0.2
        done
    fi
    for name in slurmd-n1 slurmd-n2 slurmctld munged; do
        [[ -f $dir/$name.pid ]] || continue
        pid=$(< "$dir/$name.pid")
        kill "$pid" || continue
        for _ in $(seq 100); do  # until it has closed its files; it may linger as a zombie
            [[ -e /proc/$pid/exe ]] || break
            sleep 0.1
        done
    done
}

"$1" "${@:3}"
