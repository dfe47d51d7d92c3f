"""Undoing all that killed runs left on this machine."""

from perwatt.engines.leftovers import end_leftovers
from perwatt.gpu.restore import Restored, restore_gpus


def restore_machine() -> Restored:
    result = restore_gpus()
    for gone, sentence in end_leftovers():
        (result.done if gone else result.failed).append(sentence)
    return result
