"""A finding's advice after a study, which may have done what it advises."""

import re
from collections.abc import Collection

from perwatt.knobs.families import GPU, is_pace

CURED = "The recipe's runs no longer show it."


def advice_after_tune(advice: str, tried: Collection[str]) -> str:
    """Without its sentences that send the reader to `perwatt tune` for knobs that were `tried`."""

    def stands(sentence: str) -> bool:
        if "`perwatt tune" not in sentence:
            return True
        if "--gpu-control" in sentence:
            return not any(map(GPU.owns, tried))
        if "--slo tpot" in sentence:
            return not any(map(is_pace, tried))
        return any(knob not in tried for knob in re.findall(r"--knob ([\w.-]+)=", sentence))

    kept = filter(stands, re.split(r"(?<=[.`])\s+(?=[A-Z`])", advice))
    return " ".join(kept) or "This study has measured what could change it."
