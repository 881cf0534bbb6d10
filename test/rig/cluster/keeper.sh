#!/bin/sh
# Runs a command in new cgroups that bound its memory and its processes:
#   keeper.sh NAME FOLDER COMMAND...
# When the command has ended, however that came about, it removes the cgroups and the folder.
set -u
name=$1 folder=$2
shift 2
memory=$((12 << 30)) processes=8192
top=/sys/fs/cgroup
groups= limits=0

clean_up() {
  for group in $groups; do
    # The last processes take a moment to leave.
    for _ in $(seq 100); do
      [ -d "$group" ] || break
      find "$group" -depth -type d -delete 2>/dev/null || sleep 0.1
    done
  done
  rm -rf --one-file-system "$folder"
}
trap clean_up EXIT
# The command ends when its input does. Until then, nothing may keep this script from cleaning up.
trap : INT TERM HUP PIPE

add_group() {
  mkdir "$1/$name" || exit 1
  groups="$groups $1/$name"
  # Version 1 lets no process into a cpuset that is empty.
  if [ ! -e "$1/cgroup.controllers" ] && [ -e "$1/cpuset.cpus" ]; then
    for file in cpuset.cpus cpuset.mems; do cat "$1/$file" >"$1/$name/$file"; done
  fi
  for limit in memory.limit_in_bytes=$memory memory.max=$memory pids.max=$processes; do
    [ -e "$1/$name/${limit%=*}" ] || continue
    echo "${limit#*=}" >"$1/$name/${limit%=*}" || exit 1
    limits=$((limits + 1))
  done
}

if [ -e $top/cgroup.controllers ]; then
  # In version 2 a cgroup that has processes cannot hand controllers down, so ours goes at the top.
  add_group $top
else
  while IFS=: read -r _ controllers path; do
    hierarchy=$top/${controllers#name=}
    [ -n "$controllers" ] || hierarchy=$top/unified
    [ ! -d "$hierarchy$path" ] || add_group "$hierarchy${path%/}"
  done </proc/self/cgroup
fi

[ $limits = 2 ] || { echo "cannot limit both the memory and the processes of the cluster" >&2; exit 1; }
CLUSTER_CGROUPS=$groups sh "$(dirname "$0")/join-cgroups.sh" machine "$@"
