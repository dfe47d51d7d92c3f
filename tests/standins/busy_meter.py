"""Makes a stand-in GPU draw power while a real engine computes on the CPU."""

import re
import threading
import time
from contextlib import contextmanager, suppress

import psutil

IDLE_W, BUSY_W = 20.0, 100.0  # A core that computes adds the difference. Run the engine on one thread.
PERIOD_S = 0.1
ENGINE_CORE = re.compile(r"VLLM::(EngineCore|Worker)|sglang::scheduler")


class BusyMeter:
    """It charges for CPU time, so that other work on the machine does not count. `joules` is its own total."""

    def __init__(self, gpu):
        self.gpu, self.joules, self.stopped = gpu, 0.0, threading.Event()
        self._cores, self._searched_s = {}, 0.0

    def run(self):
        last_s, draw_w = time.monotonic(), IDLE_W
        while not self.stopped.wait(PERIOD_S):
            busy_s, now_s = self._newly_busy_s(), time.monotonic()
            self.joules += draw_w * (now_s - last_s)
            draw_w, last_s = IDLE_W + (BUSY_W - IDLE_W) * busy_s / (now_s - last_s), now_s
            self.gpu.set(draw_w=round(draw_w, 2))

    def _newly_busy_s(self):
        if time.monotonic() - self._searched_s > 1:
            self._searched_s = time.monotonic()
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if process not in self._cores and ENGINE_CORE.match(" ".join(process.cmdline())):
                        self._cores[process] = sum(process.cpu_times()[:2])
                        self.gpu.carry(process.pid)
        busy_s = 0.0
        for process, before_s in list(self._cores.items()):
            try:
                self._cores[process] = sum(process.cpu_times()[:2])
                busy_s += self._cores[process] - before_s
            except psutil.Error:
                del self._cores[process]
        return busy_s


@contextmanager
def busy_meter(nvml):
    """A stand-in GPU that follows the engines which this process has started, or will start."""
    meter = BusyMeter(nvml.add(draw_w=IDLE_W, limit_w=300, max_limit_w=300))
    thread = threading.Thread(target=meter.run)
    thread.start()
    try:
        yield meter
    finally:
        meter.stopped.set()
        thread.join()
