"""What went wrong with a run, in words."""

from perwatt.records.run import Run


def why_none_succeeded(run: Run) -> str:
    error = run.first_error
    return f"The first error: {error}" if error else "None ended in time: give a longer --duration."
