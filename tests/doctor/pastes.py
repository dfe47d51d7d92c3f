"""Text in the shapes that the tools print, and a way to ask the doctor about it."""

from datetime import datetime, timedelta

from perwatt.doctor.consult import Question, gather
from perwatt.doctor.diagnosis import diagnosis_of

START = datetime(2026, 3, 2, 10, 0, 0)
GB10 = {"name": "NVIDIA GB10", "limit": None, "top": 3003, "memory": None, "mem": 0}


def unit(value, name):
    return "N/A" if value is None else f"{value} {name}"


def query(at_s=0, *gpus, **gpu):
    """`nvidia-smi -q`."""
    blocks = "".join(_gpu(place, **each) for place, each in enumerate(gpus or [gpu]))
    stamp = (START + timedelta(seconds=at_s)).ctime()
    return f"\n==============NVSMI LOG==============\n\nTimestamp          : {stamp}\n{blocks}"


def _gpu(
    place, name="NVIDIA A10", power=90, limit=150, default=None, clock=1695, top=1695, util=97, mem=60, temp=60,
    memory=23028, active=(), counter=0,
):  # fmt: skip
    reasons = ["Idle", "SW Power Cap", "HW Slowdown", "HW Thermal Slowdown", "HW Power Brake Slowdown"]
    states = "\n".join(
        f"        {reason:<30}: {'Active' if reason in active else 'Not Active'}"
        for reason in [*reasons, "SW Thermal Slowdown"]
    )
    return f"""GPU 00000000:{place + 1:02X}:00.0
    Product Name                      : {name}
    Clocks Event Reasons
{states}
    Clocks Event Reasons Counters
        SW Power Capping              : {counter} us
    FB Memory Usage
        Total                         : {unit(memory, "MiB")}
        Used                          : {unit(memory and memory - 1000, "MiB")}
    BAR1 Memory Usage
        Total                         : 32768 MiB
        Used                          : 1 MiB
    Utilization
        GPU                           : {util} %
        Memory                        : {mem} %
    Temperature
        GPU Current Temp              : {temp} C
    GPU Power Readings
        Average Power Draw            : {power} W
        Instantaneous Power Draw      : {power + 7} W
        Current Power Limit           : {unit(limit, "W")}
        Default Power Limit           : {unit(default or limit, "W")}
    GPU Memory Power Readings
        Average Power Draw            : 11.00 W
    Clocks
        SM                            : {clock} MHz
    Max Clocks
        SM                            : {top} MHz
"""


def table(name="NVIDIA A10", power=90, cap="150W", util=97, memory="21000MiB /  23028MiB"):
    return f"""Mon Mar  2 10:00:00 2026
+-----------------------------------------------------------------------------------------+
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|=========================================+========================+======================|
|   0  {name:<30} On  |   00000000:01:00.0 Off |                    0 |
|  0%   61C    P0            {power}W /  {cap} |   {memory} |     {util}%      Default |
+-----------------------------------------+------------------------+----------------------+
|    0   N/A  N/A            4242      C   VLLM::EngineCore                      20990MiB |
"""


def dmon(rows):
    """Each row is the GPU's index, W, °C, % busy, % memory and MHz."""
    header = "# gpu    pwr  gtemp  mtemp     sm    mem   mclk   pclk\n"
    header += "# Idx      W      C      C      %      %    MHz    MHz\n"
    return header + "".join(f"{i:5}{w:7}{c:7}      -{sm:7}{mem:7}      -{mhz:7}\n" for i, w, c, sm, mem, mhz in rows)


XML = """<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v11.dtd">
<nvidia_smi_log>
\t<timestamp>Mon Mar  2 10:00:00 2026</timestamp>
\t<gpu id="00000000:01:00.0">
\t\t<product_name>NVIDIA L4</product_name>
\t\t<clocks_throttle_reasons>
\t\t\t<clocks_throttle_reason_sw_power_cap>Active</clocks_throttle_reason_sw_power_cap>
\t\t</clocks_throttle_reasons>
\t\t<utilization>
\t\t\t<gpu_util>99 %</gpu_util>
\t\t</utilization>
\t\t<power_readings>
\t\t\t<power_draw>71.50 W</power_draw>
\t\t\t<power_limit>72.00 W</power_limit>
\t\t</power_readings>
\t\t<clocks>
\t\t\t<sm_clock>1200 MHz</sm_clock>
\t\t</clocks>
\t\t<max_clocks>
\t\t\t<sm_clock>2040 MHz</sm_clock>
\t\t</max_clocks>
\t</gpu>
</nvidia_smi_log>
"""


def dcgm(power=60, host="node-a"):
    labels = f'{{gpu="0",UUID="GPU-{host}",modelName="NVIDIA L4",Hostname="{host}"}}'
    return f"# HELP\nDCGM_FI_DEV_POWER_USAGE{labels} {power}\nDCGM_FI_DEV_GPU_UTIL{labels} 90\n"


def log(*rows):
    """vLLM's statistics, 10 s apart. Each row is running, waiting, % of the cache, tokens/s and any more text."""
    return "".join(
        f"(APIServer pid=1) INFO {START + timedelta(seconds=10 * place):%m-%d %H:%M:%S} [loggers.py:271] Engine 000: "
        f"Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {rate} tokens/s, Running: {running} reqs, "
        f"Waiting: {waiting} reqs, {''.join(more)}GPU KV cache usage: {kv}%, Prefix cache hit rate: 0.0%\n"
        for place, (running, waiting, kv, rate, *more) in enumerate(rows)
    )


def metrics(*ranks, at_s=None, cpu_s=1.0, started=1.7e9, tokens=0):
    """A scrape, after the line that `date` prints. Each rank is running, waiting and the share of the cache."""
    lines = [] if at_s is None else [f"{START + timedelta(seconds=at_s):%a %b %d %H:%M:%S UTC %Y}"]
    lines += [
        'python_info{major="3"} 1.0',
        f"process_start_time_seconds {started}",
        f"process_cpu_seconds_total {cpu_s}",
    ]
    for rank, values in enumerate(ranks):
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "generation_tokens_total")
        lines += (f'vllm:{n}{{engine="{rank}"}} {v}' for n, v in zip(names, (*values, tokens), strict=True))
    return "\n".join(lines) + "\n"


def write(folder, **texts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder


def ask(*paths, **question):
    asked = Question(paths=list(paths), **question)
    assert not asked.is_live or asked.urls, "a test never looks for this machine's engines"
    return diagnosis_of(gather(asked, lambda _: None))


def ask_about(folder, *texts, **question):
    files = {f"paste{place}": text for place, text in enumerate(texts)}
    return ask(*(write(folder, **files) / name for name in files), **question)


def codes(diagnosis, severity=None):
    return [finding.code for finding in diagnosis.findings if severity in (None, finding.severity)]


def problems(diagnosis):
    return codes(diagnosis, "problem")


def finding(diagnosis, code):
    return next(each for each in diagnosis.findings if each.code == code)


def ruled_out(diagnosis):
    return {each.code: each.evidence for each in diagnosis.ruled_out}


def undecided(diagnosis):
    return {each.code: each for each in diagnosis.undecided}
