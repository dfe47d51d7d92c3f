"""vLLM's length histograms, as /metrics gives them."""

BOUNDS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000)


def scrape(prompts, outputs, started=1.7e9):
    lines = [f"process_start_time_seconds {started}"] if started else []
    for name, lengths in (("prompt", prompts), ("generation", outputs)):
        series = f"vllm:request_{name}_tokens"
        lines += [f'{series}_bucket{{le="{b}.0",model_name="m"}} {sum(n <= b for n in lengths)}.0' for b in BOUNDS]
        lines += [f'{series}_bucket{{le="+Inf",model_name="m"}} {len(lengths)}.0']
        lines += [f'{series}_count{{model_name="m"}} {len(lengths)}', f'{series}_sum{{model_name="m"}} {sum(lengths)}']
    return "\n".join(lines) + "\n"
