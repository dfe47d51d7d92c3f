#!/bin/sh
# GPU settings from a SIMULATED rig, for each of its hosts: measure them on real cards before you deploy.
#   sudo ./gpu.sh         apply them
#   sudo ./gpu.sh undo    remove any clock lock
# They last until reboot, or until the driver unloads. With persistence mode off (nvidia-smi -pm 1 turns it on),
# the driver can unload whenever no program has the card open.
set -u

apply() {
    nvidia-smi -i 0 -lgc 1380,1380
}

undo() {
    status=0
    nvidia-smi -i 0 -rgc || status=1
    return $status
}

case "${1:-apply}" in
    apply)
        apply || { echo "gpu.sh: not every setting was applied. Are you root? 'gpu.sh undo' goes back." >&2; exit 1; }
        echo "Applied. This lasts until reboot: run gpu.sh again at each boot." ;;
    undo | --undo)
        undo ;;
    *)
        echo "usage: gpu.sh [undo]" >&2
        exit 2 ;;
esac
