"""The API server: CPU that every request and every streamed token must pass through, first come, first served."""

from perwatt.hardware.gpus import Coefficients

INTAKE_SLICE_S = 0.05  # its event loop takes in so much new work at a time, and then serves the open streams


def intake_s(fit: Coefficients, prompt_tokens: float) -> float:
    return (fit.api_request_us + fit.api_prompt_token_us * prompt_tokens) * 1e-6


class Frontend:
    """The processes of one server, as one queue. Streaming is a steady flow of work; a request is a lump."""

    def __init__(self, fit: Coefficients, processes: int, stream_interval: int) -> None:
        self._fit, self._processes = fit, processes
        self._token_s = (fit.api_output_token_us + fit.api_chunk_us / stream_interval) * 1e-6 / processes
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
        wait_s, own_s = self.delay_s(now_s), intake_s(self._fit, prompt_tokens)
        self._backlog_s += own_s / self._processes
        self._work_s += own_s / self._processes
        return now_s + wait_s + own_s + self._fit.api_latency_us * 1e-6

    def stream(self, now_s: float, more_tokens_per_s: float) -> None:
        self.delay_s(now_s)
        self._flow += more_tokens_per_s * self._token_s

    def cpu_s(self, now_s: float) -> float:
        """Of one process, so far."""
        backlog_s = self.delay_s(now_s)
        return self._work_s - backlog_s
