"""A governor's folder: the plan, a line for each block, and the result so far. A restart goes on from the blocks."""

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from perwatt.govern.plan import Plan
from perwatt.govern.proof import Block
from perwatt.govern.tally import Tally
from perwatt.host.files import hand_over, read_json, write_json
from perwatt.records.errors import InputError
from perwatt.records.govern_result import GovernResult

PLAN, BLOCKS, RESULT = "plan.json", "blocks.jsonl", "result.json"
_FLAGS = {
    "block_s": "--block",
    "holdout": "--holdout",
    "limits": "--slo or --tolerance",
    "gpu_control": "--gpu-control",
    "replicas": "number of servers",
    "gpus": "number of GPUs",
    "simulated": "--simulate",
}


class Journal:
    def __init__(self, folder: Path, plan: Plan) -> None:
        """For the holder of the folder's lock. An earlier run's seed takes the place of this plan's."""
        self._folder = folder
        if (folder / PLAN).exists():
            stored = read_json(folder / PLAN, Plan)
            plan = replace(plan, seed=stored.seed)
            if other := next(
                (flag for key, flag in _FLAGS.items() if getattr(plan, key) != getattr(stored, key)), None
            ):
                raise InputError(f"{folder} holds a run with another {other}. Choose another --out for a new proof.")
        elif found := sorted(path.name for path in folder.iterdir() if path.name != "lost+found"):
            raise InputError(f"{folder} already holds {found[0]}, and nothing is overwritten. Choose another --out.")
        else:
            write_json(folder / PLAN, plan)
        self.tally = self._read(plan)

    def keep(self, block: Block) -> None:
        with (self._folder / BLOCKS).open("ab") as file:
            file.write(msgspec.json.encode(block) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        hand_over(self._folder / BLOCKS)

    def show(self, result: GovernResult) -> None:
        write_json(self._folder / RESULT, result)

    def _read(self, plan: Plan) -> Tally:
        tally, path = Tally(plan), self._folder / BLOCKS
        if path.exists():
            with path.open("r+b") as file:
                for number, line in enumerate(file, 1):
                    if not line.endswith(b"\n"):  # The run was killed as it wrote this block.
                        file.truncate(path.stat().st_size - len(line))
                        break
                    try:
                        tally.add(msgspec.json.decode(line, type=Block))
                    except (msgspec.DecodeError, UnicodeDecodeError) as error:
                        raise InputError(f"Can't read line {number} of {path}: {error}.") from None
        # A run journals nothing after the block that stopped it, so the same blocks show the same harm.
        tally.stopped = tally.proof.harm()
        return tally
