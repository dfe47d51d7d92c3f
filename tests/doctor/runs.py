"""The findings that concern a run itself, without those on the GPUs' and the engine's health."""

from perwatt.analysis.summary import summarize
from perwatt.doctor.diagnose import diagnose
from perwatt.doctor.evidence import Evidence


def run_findings(run):
    return diagnose([Evidence(run=run, summary=summarize(run), chosen={})])[0]


def gpu_findings(run):
    """Without a summary, only the rules on a run's GPU readings apply."""
    return diagnose([Evidence(run=run, chosen={})])[0]
