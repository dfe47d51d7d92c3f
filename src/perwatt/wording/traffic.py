"""What a reader must know of traffic that was taken from /metrics."""

from itertools import pairwise

from perwatt.records.load import Distribution, RequestClass
from perwatt.records.note import Note
from perwatt.records.study import Study


def traffic_notes(study: Study) -> list[Note]:
    return [_note(name, kind) for name, kind in study.workload.items() if kind.traffic_of]


def _note(name: str, kind: RequestClass) -> Note:
    lengths = (kind.prompt_tokens, kind.output_tokens)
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
