import re
from pathlib import Path

import pytest

import perwatt
from perwatt.gpu.nvml import Refused, devices
from tests.standins.nvml import NO_PERMISSION

SOURCE = Path(perwatt.__file__).parent


def test_one_file_knows_the_vendors_errors_and_constants():
    knowing = [path for path in SOURCE.rglob("*.py") if re.search(r"pynvml|NVML_[A-Z]|NVMLError", path.read_text())]
    assert knowing == [SOURCE / "gpu" / "nvml.py"]


@pytest.mark.parametrize(("error", "no_permission"), [(NO_PERMISSION, True), (999, False)])
def test_every_setter_refuses_in_our_own_words(nvml, error, no_permission):
    nvml.add(setter_error=error)
    (device,) = devices()
    for setter in (lambda: device.set_power_limit(120_000), lambda: device.lock_clock(1200), device.unlock_clock):
        with pytest.raises(Refused) as refusal:
            setter()
        assert refusal.value.no_permission is no_permission
