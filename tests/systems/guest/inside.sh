#!/bin/bash
# Runs as root in the guest of run.sh, and leaves a recording of each job in /mnt.
# Usage: inside.sh v1|v2
here=$(dirname "$0")
cd /sys/fs/cgroup || exit

record() {
    local cgroup=$1 name=$2
    shift 2
    (echo $BASHPID >"$cgroup/cgroup.procs" && exec memwhy run -o "/mnt/$name" -- python "$@")
}

if [ "$1" = v1 ]; then
    # As in a container: the limit is the pod's, and only the container's own part is mounted.
    mount -t cgroup -o memory none /sys/fs/cgroup && cd /sys/fs/cgroup || exit
    mkdir -p pod/box
    echo 500M >pod/memory.limit_in_bytes
    mount --bind pod/box /media
    cd / && umount /sys/fs/cgroup
    record /media v1-kill "$here/victim.py"
    exit
fi

mount -t cgroup2 none /sys/fs/cgroup && cd /sys/fs/cgroup || exit
echo +memory >cgroup.subtree_control
mkdir -p job/step throttled plain
echo 500M >job/memory.max
record job/step v2-kill "$here/victim.py"
echo 700M >throttled/memory.high
record throttled throttled "$here/jobs.py" leak
echo 250 >/proc/sys/vm/nr_hugepages
record plain huge "$here/jobs.py" huge

# As on Ubuntu: only an ancestor may read a process's memory.
echo 1 >/proc/sys/kernel/yama/ptrace_scope || exit
setpriv --bounding-set -sys_ptrace memwhy run -o /mnt/yama -- python "$here/jobs.py" long_leak
