"""What went wrong, in the log of any engine: crashes, a lack of memory, failed requests, and layers left on the CPU."""

import re

from msgspec.structs import replace

from perwatt.doctor.evidence import Crash, Offload
from perwatt.doctor.parsers.gathered import Gathered, Reader

LONGEST_LINE, LONGEST_CAUSE, MOST_CRASHES = 2000, 200, 1000


def _any_of(phrases: str) -> re.Pattern[str]:
    return re.compile("|".join(line.strip() for line in phrases.strip().splitlines()))


_FATAL = _any_of(r"""
    EngineCore (?:failed to start|encountered a fatal error)|EngineDeadError|Engine core initialization failed
    (?:Engine|Worker|worker) .{0,60}\b(?:died|failed to start)|WorkerProc .{0,20}(?:failed|hit an exception)
    LLMEngine (?:has failed|is already dead)|Engine (?:iteration timed out|background task failed)|loop has errored
    (?:Scheduler|Manager|Controller|TpModelWorker\w*) hit an exception|Received sigquit from a child
    [Ww]atchdog (?:timeout(?!.*soft=True)|caught collective|thread terminated)|Ray(?:Actor|Task)Error|ActorDiedError
    runner (?:process )?(?:has )?(?:terminated|no longer running|unexpectedly stopped)|error loading (?:llama|model)
    GGML_ASSERT|failed to load model|(?:CUDA|HIP|ROCm|NCCL) error[: ]|fallen off the bus|CrashLoopBackOff
    Segmentation fault|core dumped|Fatal Python error|terminate called|SIG(?:SEGV|ABRT|BUS|ILL)\b|Illegal instruction
    ^Killed$|(?<=\d )Killed\b|exited with code (?!0|130|143)\d
    Main process exited, code=(?:killed, status=9|dumped|exited)
    (?:vllm|serve|server\.py|sglang): error:
""")
_MEMORY = _any_of(r"""
    OutOfMemoryError|(?:CUDA|HIP|XPU|Prefill|error:|failed:) out of memory|Out of memory: Kill|OOMKilled|oom-kill
    No available memory for the cache|can be stored in KV cache|larger than the available KV cache memory
    Free memory on device .{0,80}is less than|Not enough (?:GPU )?memory|requires more (?:system|gpu) memory
    (?:failed|unable) to allocate .{0,40}(?:buffer|memory)|std::bad_alloc|Cannot allocate memory|\bMemoryError
    OUT_OF_(?:DEVICE_|HOST_)?MEMORY|OutOfDeviceMemory|CUBLAS_STATUS_ALLOC_FAILED|leave no GPU memory
""")
_EXCEPTION = re.compile(r"\b(?:\w+\.)*\w*(?:Error|Exception): .+")
# Advice, quoted prompts and source code name these faults too.
_HARMLESS = re.compile(
    r"^#|\b(?:INFO|DEBUG|WARN(?:ING)?|\w+Warning)\b|[Ww]arning:|^[\d.]+ [IWD] |Receive: obj=| raise \w"
)
_ERROR = re.compile(r"\b(?:ERROR|CRITICAL|FATAL)\b|^[\d.]+ E ")
_OF_AN_ENGINE = re.compile(r"vllm|sglang|llama|\((?:APIServer|EngineCore)", re.I)
_STARTED = _any_of("Application startup complete|server is fired up|runner started in|server is listening on")
_STOPPING = _any_of(r"Shutting down|KeyboardInterrupt|SIGTERM|Shutdown initiated|systemd\[\d+\]: Stopping")
# The access logs of Uvicorn, Ollama and llama.cpp.
_RESPONSE = re.compile(
    r'"POST \S+ HTTP/[\d.]+" (\d{3})|\| *(\d{3}) *\|[^|]*\|[^|]*\| *POST|request: POST \S+ \S+ (\d{3})'
)
_LAYERS = re.compile(r"offloaded (?P<gpu>\d{1,4})/(?P<all>\d{1,4}) layers to GPU")
_PLANNED_LAYERS = re.compile(r"layers\.model=(?P<all>\d{1,4}) layers\.offload=(?P<gpu>\d{1,4})")
_OLLAMA_PS = re.compile(r"[GM]B\s+(?:\d+%/(\d+)% CPU/GPU|100% ([CG]PU))")
_NO_GPU = re.compile(r"no compatible GPUs were discovered|no usable GPU found|inference compute.* library=cpu")


class Failures(Reader):
    kind = "engine log"

    def __init__(self, gathered: Gathered) -> None:
        super().__init__(gathered)
        self._crash: Crash | None = None  # since the engine last started
        self._exception = ""  # the first since the engine last showed life
        self._error_lines = self._signs_seen = 0
        self._in_traceback = self._unhandled = self._stopping = self._of_an_engine = False

    def take(self, line: str) -> bool:
        line = line[:LONGEST_LINE]
        self._forget_if_alive()
        self._of_an_engine = self._of_an_engine or bool(_OF_AN_ENGINE.search(line))
        if response := _RESPONSE.search(line):
            status = int(response[response.lastindex or 0])
            self.gathered.responses[status] += 1
            self.gathered.signs_of_life += status < 400
            return True
        if _STARTED.search(line):
            self._end_crash(restarted=True)
            self._stopping = False
            self.gathered.signs_of_life += 1
            return True
        if _STOPPING.search(line):
            self._stopping = True  # Workers that are told to stop complain as if they had crashed.
        return self._take_layers(line) or (not self._stopping and not _HARMLESS.search(line) and self._take_fault(line))

    def _forget_if_alive(self) -> None:
        """An exception that the engine outlived is no cause of a later crash."""
        if self._signs_seen != self.gathered.signs_of_life:
            self._exception, self._unhandled, self._signs_seen = "", False, self.gathered.signs_of_life

    def _take_fault(self, line: str) -> bool:
        memory, fatal, exception = _MEMORY.search(line), _FATAL.search(line), _EXCEPTION.search(line)
        is_error = bool(_ERROR.search(line))
        if exception and not self._exception:
            self._exception = exception[0]
        if "Traceback (most recent call last)" in line:
            self._in_traceback = not is_error  # One that is logged as an error was caught.
        elif exception and self._in_traceback:
            self._in_traceback, self._unhandled = False, True
        if found := memory or fatal:
            self._crash = self._crash or Crash(cause=self._exception or line[found.start() :], died=False)
        if crash := self._crash:
            # What follows the first error is mostly its echo, but a lack of memory outranks all.
            if memory and not crash.out_of_memory:
                crash = replace(crash, cause=exception[0] if exception else line[memory.start() :], out_of_memory=True)
            elif exception and not (crash.out_of_memory or _EXCEPTION.match(crash.cause)):
                crash = replace(crash, cause=exception[0])
            self._crash = replace(crash, died=crash.died or bool(fatal))
        self._error_lines += bool(is_error or exception)
        return bool(found or is_error or exception)

    def _take_layers(self, line: str) -> bool:
        if layers := _LAYERS.search(line) or _PLANNED_LAYERS.search(line):
            on_gpu, total = int(layers["gpu"]), max(1, int(layers["all"]))
            offload = Offload(gpu_share=on_gpu / total, text=f"{on_gpu} of {total} layers are on the GPU")
        elif listed := _OLLAMA_PS.search(line):
            percent = int(listed[1] or (100 if listed[2] == "GPU" else 0))
            offload = Offload(gpu_share=percent / 100, text=f"{percent}% of the model is on the GPU")
        elif _NO_GPU.search(line):
            offload = Offload(gpu_share=0, text="No GPU was found, so nothing is on one")
        else:
            return False
        self.gathered.offloads.append(offload)
        return True

    def _end_crash(self, *, restarted: bool) -> None:
        if self._crash and len(self.gathered.crashes) < MOST_CRASHES:
            cause, died = self._crash.cause[:LONGEST_CAUSE], self._crash.died or restarted
            self.gathered.crashes.append(replace(self._crash, cause=cause, died=died, restarted=restarted))
        self._crash = None

    def close(self) -> None:
        self._forget_if_alive()
        if self._of_an_engine or self._crash or any(launch.started for launch in self.gathered.launches):
            self.gathered.error_lines += self._error_lines
            if self._unhandled:  # The log ends in a traceback that nothing caught.
                self._crash = replace(self._crash or Crash(cause=self._exception), died=True)
        self._end_crash(restarted=False)
