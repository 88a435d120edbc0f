#!/bin/busybox sh
# The guest's only process. guest.rs reads its console, and the logits on its second serial port.
set -e -o pipefail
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

# Once the selftest has printed a line it holds the device, so a second host is turned away.
forebay selftest --board pci:$device | {
    read -r _
    { forebay devices --board pci:$device 2>&1 || true; } | grep "is in use"
    cat
}
run pci:$device pci

# uio_pci_generic skips a 64-bit BAR. This driver, for another card, maps BAR 2 whatever it is.
insmod /uio.ko
insmod /uio_cif.ko
echo "1af4 1110" >/sys/bus/pci/drivers/hilscher/new_id
run uio:uio0 uio "--residency dense-disk-stream --sram 192KiB"

stty -F /dev/ttyS1 raw
cat /tmp/pci /tmp/uio >/dev/ttyS1
echo "the guest passed"
