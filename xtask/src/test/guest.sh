#!/bin/busybox sh
# The guest's only process. guest.rs reads its console, and the logits on its second serial port.
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /proc /sys /tmp
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
trap 'reboot -f' EXIT
echo "the guest runs Linux $(uname -r)"
device=0000:00:04.0

run() {
    forebay run /model --board "$1" --tokens "$PROMPT" -n 3 --ignore-eos --logits "/tmp/$2" $3
}

forebay selftest --board pci:$device
run pci:$device pci

# A second host is turned away while the first holds the device.
flock /sys/bus/pci/devices/$device/resource2 forebay devices --board pci:$device 2>&1 | grep "in use"

insmod /uio.ko
insmod /uio_pci_generic.ko
echo "1af4 1110" >/sys/bus/pci/drivers/uio_pci_generic/new_id
run uio:uio0 uio "--residency dense-disk-stream --sram 192KiB"

stty -F /dev/ttyS1 raw
cat /tmp/pci /tmp/uio >/dev/ttyS1
echo "the guest passed"
