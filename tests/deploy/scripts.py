"""Writing and running a recipe's serve.sh."""

import os
import shlex
import subprocess
from contextlib import contextmanager, suppress

from perwatt.client.once import try_request
from perwatt.client.server import probe
from perwatt.deploy.deployment import deployment_of
from perwatt.deploy.write.serve_script import serve_sh
from perwatt.records.errors import PerwattError
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Target
from tests.waiting import wait_until


def recipe(folder, command, settings):
    target = Target(command=tuple(shlex.split(command)))
    for name, text in serve_sh(deployment_of(target, RigFacts(engine="vllm"), settings), target).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder / "serve.sh"


@contextmanager
def serving(script, port, key=None, timeout_s=60):
    """Run a recipe until a real request succeeds, and end it afterwards."""

    def answers():
        assert process.poll() is None, "serve.sh ended"
        with suppress(PerwattError):
            return try_request(probe(f"http://127.0.0.1:{port}", api_key=key)) is None

    with subprocess.Popen([script], cwd="/", env=os.environ | {"OPENAI_API_KEY": key or ""}) as process:
        try:
            wait_until(answers, timeout_s)
            yield
        finally:
            process.terminate()
