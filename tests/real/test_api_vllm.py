import asyncio
import gzip

import pytest

from perwatt import api

pytestmark = pytest.mark.engines


def test_from_a_notebook_a_bench_prints_nothing_and_vllms_log_keeps_no_secret(vllm_command, tmp_path, capfd):
    variables = ["VLLM_LOGGING_LEVEL=DEBUG", "VLLM_OUR_STORE=redis://:n0t4y0u11@cache", "OMP_NUM_THREADS=1"]
    flags = ["--api-key", "n0t4y0u22", "--additional-config", '{"store": {"access_token": "n0t4y0u33"}}']
    study = {
        "engine": {"command": [*variables, *vllm_command, *flags]},
        "workload": {"main": {"prompt_tokens": 40, "output_tokens": 4}},
        "requests": 2,
        "warmup": 0,
    }

    async def cell():
        return api.bench(study, out=tmp_path / "out")

    assert (asyncio.run(cell()).output_tokens, capfd.readouterr()) == (8, ("", ""))
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    written = b"".join(gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in files)
    assert (b"'access_token': '<redacted>'" in written, b"n0t4y0u" in written) == (True, False)
