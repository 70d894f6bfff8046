#!/bin/bash
# PID 1 of the user's host, in namespaces of its own:   boot.sh TREE FOLDER SECOND_ADDRESS
# FOLDER/files holds files to lay over the tree. The host ends when its standard input closes, and the kernel
# then takes away its processes, mounts, network and disks.
set -euo pipefail
tree=$1
cd "$2"

# A sparse file that has no name, so that nothing is left to delete.
new_disk() {
    truncate --size=100G disk.img
    mkfs.ext4 -q -m 0 -O ^has_journal -E lazy_itable_init=1 disk.img
    mount --mkdir -o loop,discard,nobarrier,noinit_itable disk.img "$1"
    rm disk.img
}

new_disk disk
mkdir disk/{upper,work,home,docker,tmp} root
ln -s "$tree" tree
mount -t overlay -o lowerdir=tree,upperdir=disk/upper,workdir=disk/work overlay root
cp -r files/. root
# The engines' own overlays cannot lie on an overlay.
mount --bind disk/home root/home
mount --bind disk/tmp root/tmp
mount --bind --mkdir disk/docker root/var/lib/docker
# The images are on another disk than Docker's folder, as on a server whose data-root was moved.
new_disk root/var/lib/containerd
chmod 1777 root/tmp

mount -t proc proc root/proc
mount -t sysfs sysfs root/sys
mount -t tmpfs -o mode=755 tmpfs root/run
mount -t tmpfs -o mode=755 tmpfs root/dev
mkdir root/dev/net
for device in null zero full random urandom tty net/tun; do
    cp -a "/dev/$device" "root/dev/$device"
    chmod 666 "root/dev/$device"
done
mount --mkdir -t devpts -o ptmxmode=666 devpts root/dev/pts
mount --mkdir -t tmpfs tmpfs root/dev/shm
ln -s pts/ptmx /proc/self/fd root/dev
ln -s fd/0 root/dev/stdin
ln -s fd/1 root/dev/stdout
ln -s fd/2 root/dev/stderr

mount -t tmpfs -o mode=755 tmpfs root/sys/fs/cgroup
findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS |
    while read -r target type options; do
        mount --mkdir -t "$type" -o "$options" "$type" "root$target"
    done

cd root
mkdir old
pivot_root . old
cd /
hash -r
umount --lazy old
rmdir old
mount --make-rshared /

# On cgroup v2, only a group with no processes of its own can hand its controllers down.
if [[ -f /sys/fs/cgroup/cgroup.controllers ]]; then
    mkdir /sys/fs/cgroup/init
    echo 1 > /sys/fs/cgroup/init/cgroup.procs
fi

hostname workstation
useradd --create-home --shell /bin/bash --uid 1000 --groups docker user
install -d -m 700 -o user /run/user/1000

echo 'waiting for the network'
read -r
ip address add "$3" dev lo
dnsmasq
containerd &> /var/log/containerd.log &
dockerd --containerd=/run/containerd/containerd.sock &> /var/log/dockerd.log &
exec tini -- cat
