#!/bin/bash
# The first process of a cluster's node, which has namespaces of every kind but user:
#   node-init.sh NAME DISK
# DISK is the folder that outlasts a reboot. It has the node's configuration in config/.
# A kubelet and kube-proxy write sysctls and cgroups of the whole machine, so those are out of reach before they start.
set -eu
name=$1 disk=$2
hostname "$name"

# The hierarchies are mounted anew, so that this node's own cgroup is their root.
mapfile -t hierarchies < <(awk '$3 ~ /^cgroup2?$/ && $2 ~ "^/sys/fs/cgroup" && !seen[$2]++ { print $3, $4, $2 }' /proc/self/mounts)
umount --lazy /sys
mount -t sysfs -o ro sysfs /sys
[ "${hierarchies[0]##* }" = /sys/fs/cgroup ] || mount -t tmpfs cgroups /sys/fs/cgroup
for hierarchy in "${hierarchies[@]}"; do
  read -r type options path <<<"$hierarchy"
  mkdir -p "$path"
  [ "$type" = cgroup ] || options=rw
  mount -t "$type" -o "${options/,release_agent=*,name/,name}" cgroup "$path"
done
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  mkdir /sys/fs/cgroup/init
  echo 0 >/sys/fs/cgroup/init/cgroup.procs
  read -r -a controllers </sys/fs/cgroup/cgroup.controllers
  echo "${controllers[@]/#/+}" >/sys/fs/cgroup/cgroup.subtree_control
fi

umount --lazy /run
mount -t tmpfs -o mode=755 run /run
mkdir /run/dev /run/bin /run/masks
# The programs may be in a folder that is about to be hidden.
for program in "$disk"/config/bin/*; do
  touch "/run/bin/${program##*/}"
  mount --bind "$program" "/run/bin/${program##*/}"
done

# A privileged container gets every device that its node has.
mount -t tmpfs -o mode=755 dev /run/dev
mkdir /run/dev/{net,pts,shm}
for device in null zero full random urandom tty net/tun vhost-net; do
  [ ! -e /dev/$device ] || cp -a /dev/$device /run/dev/$device
done
ln -s null /run/dev/kmsg
ln -s pts/ptmx /run/dev/ptmx
ln -s /proc/self/fd /run/dev/fd
mount -t devpts -o newinstance,ptmxmode=666 pts /run/dev/pts
mount -t tmpfs shm /run/dev/shm
mount --move /run/dev /dev

for folder in vm kernel fs; do mount --bind -o ro /proc/sys/$folder /proc/sys/$folder; done
# The kubelet insists on these values. It is shown files that have them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  mask=$(mktemp -p /run/masks)
  echo "${setting#*=}" >"$mask"
  mount --bind -o ro "$mask" "/proc/sys/${setting%=*}"
done

# A real node has no Node.js.
while program=$(hash -r && command -v node) && [ -x "$program" ]; do mount --bind /dev/null "$program"; done
mount -t overlay -o "lowerdir=/etc,upperdir=$disk/etc,workdir=$disk/work" etc /etc
# Packages on this computer, such as podman, bring network configs whose plugins no node has.
mkdir -p "$disk/cni" /etc/cni
mount --bind "$disk/cni" /etc/cni
rm -rf /etc/containerd
for folder in var/lib var/log opt; do mount --bind "$disk/$folder" "/$folder"; done
mount --make-rshared /

# Nothing of this computer's environment, such as a proxy, is meant for the node.
service() {
  while :; do
    env -i PATH=/run/bin:/usr/sbin:/usr/bin:/sbin:/bin "$@" >>"/var/log/$1.log" 2>&1 || true
    sleep 1
  done &
}

service containerd --config "$disk/config/containerd.toml"
# The kubelet exits if it finds the runtime still starting, so that is waited for, with the images.
until /run/bin/ctr --timeout 1s version >/dev/null 2>&1; do sleep 0.1; done
if [ ! -e "$disk/imported" ]; then
  while read -r archive; do /run/bin/ctr --namespace k8s.io images import "$archive"; done <"$disk/config/images"
  touch "$disk/imported"
fi
until [ -s "$disk/config/kubeconfig" ]; do sleep 0.1; done
read -r addresses <"$disk/config/addresses"
service kubelet --config "$disk/config/kubelet.json" --kubeconfig "$disk/config/kubeconfig" --node-ip "$addresses"
[ ! -e "$disk/config/kube-proxy.json" ] || service kube-proxy --config "$disk/config/kube-proxy.json"
wait
