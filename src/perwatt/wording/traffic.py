"""What a reader must know of traffic that was taken from a trace or from /metrics."""

from itertools import pairwise

from perwatt.records.load import Distribution, RequestClass
from perwatt.records.note import Note
from perwatt.records.study import Study
from perwatt.workload.trace_notes import trace_notes

FROM_PROMETHEUS = Note(
    "traffic-from-prometheus",
    "advice",
    "The load is rebuilt from Prometheus, where bursts shorter than the scrape interval don't show. Without "
    "--peak-rate, the peak is set above the busiest minute to leave room for them.",
)


def traffic_notes(study: Study) -> list[Note]:
    notes = [note for request_class in study.workload.values() for note in trace_notes(request_class)]
    if any(request_class.prometheus for request_class in study.workload.values()):
        notes.append(FROM_PROMETHEUS)
    return notes + [
        _note(name, request_class) for name, request_class in study.workload.items() if request_class.traffic_of
    ]


def _note(name: str, request_class: RequestClass) -> Note:
    lengths = (request_class.prompt_tokens, request_class.output_tokens)
    prompt, output = (f"{(each.mean if isinstance(each, Distribution) else each) or 0:,.0f}" for each in lengths)
    histograms = [each.buckets for each in lengths if isinstance(each, Distribution) and each.buckets]
    widths = [high / low for buckets in histograms for low, high in pairwise(sorted(buckets)) if buckets[high]]
    coarse = (
        f"Its histograms are coarse: they give a length only within a factor of {max(widths):.2g}"
        if widths
        else "It has no histograms, so every request has those lengths"
    )
    return Note(
        "traffic-from-metrics",
        "advice",
        f"The traffic of {name} is from /metrics, with a mean of {prompt} tokens in and {output} out. {coarse}. "
        "Bursts, shared prefixes and the peak don't show there: give --peak-rate.",
    )
