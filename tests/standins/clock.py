"""A clock that moves only when a test moves it."""

import threading
from types import SimpleNamespace

from perwatt.gpu.sampler import Meter


class Clock:
    """It stands in for the `time` module inside the named modules."""

    def __init__(self, monkeypatch, *modules):
        self.now_s = 0.0
        for module in modules:
            monkeypatch.setattr(f"{module}.time", self)

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds


def metered(sources, clock, seconds, on_tick=lambda meter: None):
    """A meter that has sampled these sources for so long on the clock. `on_tick` runs when the clock moves."""
    together = SimpleNamespace(
        period_s=min(source.period_s for source in sources),
        read=lambda origin: {uuid: sample for source in sources for uuid, sample in source.read(origin).items()},
    )
    meter = Meter(sources, clock.now_s, {})

    def wait(period_s):
        clock.sleep(period_s)
        on_tick(meter)
        return meter.now_s() >= seconds

    meter.follow(together, threading.Event(), SimpleNamespace(wait=wait))
    return meter
