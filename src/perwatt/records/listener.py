"""The interface that receives progress reports during a measurement."""

from perwatt.records.run import Progress


class Listener:
    """This one ignores everything."""

    def step(self, text: str) -> None:
        """What is going on now. It replaces the step before."""

    def say(self, text: str) -> None:
        """A line that stays."""

    def stage(self, text: str) -> None:
        """A stage has begun or ended: a line in a log, and on a terminal only with --verbose."""

    def trial(self, text: str) -> None:
        """How one run of many went. It shows only with --verbose."""

    def budget(self, spent_s: float, total_s: float) -> None:
        """How much of a study's time is gone."""

    def watch(self, progress: Progress) -> bool:
        """A rig's `watch` that never stops the run."""
        return False
