"""The API server: CPU that every request and every streamed token must pass through, first come, first served."""

# No public measurement separates these three; docs/simulator.md says where they come from.
REQUEST_S = 0.0015
PROMPT_TOKEN_S = 2.5e-6
OUTPUT_TOKEN_S = 10e-6
CHUNK_S = 15e-6
TURN_S = 0.05  # its event loop takes in so much new work at a time, and then serves the open streams


def intake_s(prompt_tokens: float) -> float:
    return REQUEST_S + PROMPT_TOKEN_S * prompt_tokens


class Frontend:
    """The processes of one server, as one queue. Streaming is a steady flow of work; a request is a lump."""

    def __init__(self, processes: int, stream_interval: int) -> None:
        self._processes = processes
        self._token_s = (OUTPUT_TOKEN_S + CHUNK_S / stream_interval) / processes
        self._at_s = self._backlog_s = self._flow = self._work_s = 0.0

    def delay_s(self, now_s: float) -> float:
        """How long what is handed over now takes to get through."""
        if now_s > self._at_s:
            elapsed_s, self._at_s = now_s - self._at_s, now_s
            self._work_s += self._flow * elapsed_s
            self._backlog_s = max(0.0, self._backlog_s + (self._flow - 1) * elapsed_s)
        return self._backlog_s

    def take_in(self, now_s: float, prompt_tokens: int) -> float:
        """Returns when the engine gets the request."""
        wait_s, own_s = self.delay_s(now_s), intake_s(prompt_tokens)
        self._backlog_s += own_s / self._processes
        self._work_s += own_s / self._processes
        return now_s + wait_s + own_s

    def stream(self, now_s: float, more_tokens_per_s: float) -> None:
        self.delay_s(now_s)
        self._flow += more_tokens_per_s * self._token_s

    def cpu_s(self, now_s: float) -> float:
        """Of one process, so far."""
        backlog_s = self.delay_s(now_s)
        return self._work_s - backlog_s
