"""Whether a power cap did anything."""

from collections.abc import Sequence

from perwatt.analysis.capping import peak_under_unused_cap_w
from perwatt.records.finding import Finding
from perwatt.records.run import Run


def cap_not_binding(runs: Sequence[Run], cap_w: float) -> Finding | None:
    """A finding where the cap cost no GPU its clock in these runs, so that any gain under it is noise."""
    if (highest := peak_under_unused_cap_w(runs, cap_w)) is None:
        return None
    reason = f"no GPU drew more than {highest:.0f} W under it" if highest < cap_w else "it cost no GPU its clock"
    return Finding(
        code="not-capped",
        severity="note",
        evidence=f"The {cap_w:g} W cap is not binding: {reason}.",
        advice="It saves nothing on this traffic. "
        f"Only a cap below {min(highest, cap_w):.0f} W, if the GPU takes one, or a lower gpu.clock would.",
    )
