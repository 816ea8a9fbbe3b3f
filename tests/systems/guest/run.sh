#!/bin/bash
# Checks real cgroups, v1 and v2, huge pages and Yama, in a QEMU guest that sees this machine's
# files read-only. Needs Debian's qemu-system-x86, busybox-static, cpio and kmod.
# Usage: run.sh MEMWHY
set -euo pipefail
memwhy=$(realpath -s "$1")
here=$(realpath "$(dirname "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

apt-get download -qq "$(apt-cache depends linux-image-amd64 | awk '/Depends/ {print $2; exit}')"
dpkg -x linux-image-*.deb kernel
release=$(ls kernel/lib/modules)
depmod -b kernel "$release"
mkdir -p initrd/{bin,host,modules} out
cp /bin/busybox initrd/bin/
modprobe -d kernel -S "$release" --show-depends -a virtio_pci 9pnet_virtio 9p |
    awk '$1 == "insmod" && !seen[$2]++ {print $2}' >modules
xargs cp -t initrd/modules <modules
cat >initrd/init <<INIT
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in $(xargs -n 1 basename <modules | xargs); do insmod /modules/\$module; done
mount -t 9p -o trans=virtio,version=9p2000.L,cache=loose,msize=262144,ro host /host
mount -t 9p -o trans=virtio,version=9p2000.L out /host/mnt
mount -t proc none /host/proc
mount -t sysfs none /host/sys
mount -t devtmpfs none /host/dev
mkdir /host/dev/shm
mount -t tmpfs none /host/dev/shm
mount -t tmpfs none /host/var/tmp
chroot /host /usr/bin/env PATH=$(dirname "$memwhy"):/usr/bin:/usr/sbin bash $here/inside.sh \$cgroups
poweroff -f
INIT
chmod +x initrd/init
(cd initrd && find . | cpio --quiet -o -H newc) >initrd.cpio

for version in 1 2; do
    timeout 600 qemu-system-x86_64 -m 2G -cpu max -nographic -no-reboot \
        -nic none -kernel kernel/boot/vmlinuz-* -initrd initrd.cpio \
        -append "console=ttyS0 loglevel=1 panic=-1 cgroups=v$version" \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -virtfs local,path=out,mount_tag=out,security_model=none </dev/null | tail -n +5
done
"$(dirname "$memwhy")/python" "$here/check.py" out
