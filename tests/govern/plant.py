"""A server made of formulas, whose latency and power follow the pace and the clock."""

import random
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from perwatt.govern.traffic import Reading, Traffic, histograms_of
from perwatt.pace.latency import LatencyCounts
from perwatt.pace.options import read_control

TOP_MHZ, LOWEST_MHZ = 1695, 210
STEP_S, PROMPT_TOKEN_S, IDLE_W, BUSY_W = 0.008, 5e-5, 40, 100
COMPUTE_SHARE = 0.4  # of a step and of a prompt, which stretches as the clock falls


class Plant:
    """Its requests end as they arrive."""

    def __init__(self, rate=5.0, seed=0):
        self.rate, self.reply_tokens, self.waiting = rate, (50, 350), 0
        self.watts, self.tpot_s = IDLE_W, STEP_S
        self._random, self._next = random.Random(seed), 0.5

    def serve(self, seconds, pace_s, clock_mhz, latency):
        """Returns the requests, their prompt tokens and their output tokens."""
        draw, share = self._random, (clock_mhz or TOP_MHZ) / TOP_MHZ
        stretch = 1 - COMPUTE_SHARE + COMPUTE_SHARE / share
        step_s = STEP_S * (1 + 0.03 * self.rate) * stretch
        self.tpot_s = max(step_s, pace_s or 0)
        self.watts = IDLE_W + (BUSY_W * share * step_s / self.tpot_s if self.rate else 0)
        requests = prompt_tokens = output_tokens = 0
        self._next -= seconds * self.rate
        while self._next < 0:
            self._next += draw.expovariate(1)
            prompt, reply = draw.randrange(200, 1800), draw.randrange(*self.reply_tokens)
            latency.first_token(ttft_s := prompt * PROMPT_TOKEN_S * stretch)
            latency.last_token(ttft_s, (reply - 1) * max(step_s * draw.uniform(0.9, 1.1), pace_s or 0), reply)
            requests, prompt_tokens, output_tokens = requests + 1, prompt_tokens + prompt, output_tokens + reply
        return requests, prompt_tokens, output_tokens

    def reading(self, setting, seconds=2.0):
        latency = LatencyCounts()
        requests, prompts, outputs = self.serve(seconds, setting.pace_s, setting.clock_mhz, latency)
        traffic = Traffic(
            seconds=seconds,
            requests=requests,
            prompt_tokens=prompts,
            output_tokens=outputs,
            latency=histograms_of(latency.counts, latency.sums),
        )
        return Reading(traffic=traffic, running=min(requests, 1), waiting=self.waiting)


class Served:
    """A plant in real time, with the /metrics of a paced vLLM."""

    def __init__(self, control, gpu=None, rate=50.0, padding=""):
        self.plant, self.control, self.gpu, self.padding = Plant(rate), control, gpu, padding
        self.frozen = self.down = False
        self.paths, self._lines, self._text = set(), {}, ""
        self._latency, self._totals, self._read_s = LatencyCounts(), [0, 0, 0], time.monotonic()

    @property
    def pace_s(self):
        control = read_control(str(self.control))
        return control.period_s if time.time() < control.expires else 0.0

    def set(self, name, value, labels):
        label_text = ",".join(f'{key}="{text}"' for key, text in ({"engine": "0"} | labels).items())
        self._lines[f"{name}{{{label_text}}}"] = float(value)

    def metrics(self):
        if self.frozen:
            return self._text
        last_s, self._read_s = self._read_s, time.monotonic()
        clock_mhz = self.gpu and self.gpu.state[1]
        grown = self.plant.serve(self._read_s - last_s, self.pace_s, clock_mhz, self._latency)
        if self.gpu:  # The stand-in library applies the clock's share itself.
            self.gpu.set(draw_w=self.plant.watts * TOP_MHZ / (clock_mhz or TOP_MHZ))
        self._totals = [total + more for total, more in zip(self._totals, grown, strict=True)]
        counters = ("time_to_first_token_seconds_count", "prompt_tokens_total", "generation_tokens_total")
        for name, value in (*zip(counters, self._totals, strict=True), ("num_requests_running", bool(self.plant.rate))):
            self.set(f"vllm:{name}", value, {})
        self.set("perwatt_pace_seconds", self.pace_s, {})
        self._latency.publish(self)
        lines = "".join(f"{series} {value}\n" for series, value in sorted(self._lines.items()))
        self._text = f"process_start_time_seconds 1.0\n{lines}{self.padding}"
        return self._text


@contextmanager
def served(control, gpu=None, **options):
    server, one_at_a_time = Served(control, gpu, **options), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.add(self.path)
            with one_at_a_time:
                body = server.metrics().encode() if self.path == "/metrics" and not server.down else b""
            self.send_response(200 if body else 503 if server.down else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            listener.shutdown()
