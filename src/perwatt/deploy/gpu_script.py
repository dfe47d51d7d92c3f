"""`recipe/gpu.sh`: the winner's GPU settings as `nvidia-smi` commands, and the way back."""

import shlex

from perwatt.deploy.deployment import Deployment

_SCRIPT = """\
#!/bin/sh
# {origin}
#   sudo ./gpu.sh         apply them
#   sudo ./gpu.sh undo    {undo_means}
# They last until reboot, or until the driver unloads. With persistence mode off (nvidia-smi -pm 1 turns it on),
# the driver can unload whenever no program has the card open.
set -u{several_hosts}

apply() {{
{apply}
}}

undo() {{
    status=0
{undo}
    return $status
}}

case "${{1:-apply}}" in
    apply)
        apply || {{ echo "gpu.sh: not every setting was applied. Are you root? 'gpu.sh undo' goes back." >&2; exit 1; }}
        echo "Applied. This lasts until reboot: run gpu.sh again at each boot." ;;
    undo | --undo)
        undo ;;
    *)
        echo "usage: gpu.sh [undo]" >&2
        exit 2 ;;
esac
"""
_SEVERAL_HOSTS = """

# The cards are on several hosts. Run this on each: it sets those that it finds there.
found=$(nvidia-smi -L)
case "$found" in
    {any_card}) ;;
    *) echo "gpu.sh: none of the cards that were measured is on this host." >&2; exit 1 ;;
esac
if_here() {{
    case "$found" in *"$2"*) nvidia-smi "$@" ;; esac
}}"""


def gpu_sh(deployment: Deployment) -> str | None:
    """None where the cards are left alone."""
    limit_w, clock_mhz, simulated = deployment.power_limit_w, deployment.clock_mhz, deployment.simulated
    # A card that is read through dcgm-exporter has no known ranges, and was never set.
    cards = [card for card in deployment.cards if card.max_power_limit_w or card.max_sm_clock_mhz]
    if not cards or not (limit_w or clock_mhz):
        return None
    apply, undo = [], []
    first_host = [card for card in cards if card.host == cards[0].host]
    spread = not simulated and len(cards) > len(first_host)
    program, any_card = "if_here" if spread else "nvidia-smi", " | ".join(f"*{shlex.quote(c.uuid)}*" for c in cards)
    for position, card in enumerate(cards if spread else first_host):
        # Indexes can change at a reboot. Simulated cards have no real UUID, so theirs must do.
        command = f"{program} -i {position if simulated else shlex.quote(card.uuid)}"
        if limit_w:
            apply.append(f"{command} -pl {limit_w:g}")
            found_w = card.power_limit_w or card.default_power_limit_w or card.max_power_limit_w
            undo.append(f"{command} -pl {found_w:g}")
        if clock_mhz:
            apply.append(f"{command} -lgc {clock_mhz:.0f},{clock_mhz:.0f}")
            undo.append(f"{command} -rgc")
    back = {"put the power limit back as it was found": limit_w, "remove any clock lock": clock_mhz}
    return _SCRIPT.format(
        origin="GPU settings from a SIMULATED rig, for each of its hosts: measure them on real cards before you deploy."
        if simulated
        else "The GPU settings that perwatt measured, for the cards that it measured them on.",
        several_hosts=_SEVERAL_HOSTS.format(any_card=any_card) if spread else "",
        undo_means=", and ".join(words for words, changed in back.items() if changed),
        apply=" &&\n".join(f"    {line}" for line in apply),
        undo="\n".join(f"    {line} || status=1" for line in undo),
    )
