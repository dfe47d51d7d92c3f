"""A stand-in for the Docker client: `run -d`, `logs -f`, `inspect` and `rm -f`, over the stand-in engine.

As with a real daemon, the container is no descendant of the caller and has none of its environment.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

FOLDER = Path(os.environ.get("STANDINS", "."))


def calls(folder):
    return [json.loads(line) for line in (folder / "docker.jsonl").read_text().splitlines()]


def run(args):
    image = next(i for i, word in enumerate(args) if word.startswith("vllm/"))
    options = list(pairwise(args[: image + 1]))
    if args[image] == "vllm/missing":
        print(f"docker: Error response from daemon: pull access denied for {args[image]}", file=sys.stderr)
        sys.exit(125)
    env = {"PATH": os.environ["PATH"]}
    for name, equals, value in (value.partition("=") for flag, value in options if flag == "-e"):
        env[name] = value if equals else os.environ[name]
    env |= {"PUBLISHED_PORT": dict(options)["-p"].split(":")[-2]} if "-p" in args[:image] else {}
    container = FOLDER / f"container-{secrets.token_hex(32)}"
    container.mkdir()
    (container / "name").write_text(dict(options).get("--name", ""))
    script = '"$@" >log 2>&1; echo $? >status.new; mv status.new status'
    (container / "log").touch()
    engine = [FOLDER / "vllm", "serve", *args[image + 1 :]]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    shell = subprocess.Popen(
        ["sh", "-c", script, "sh", *engine], cwd=container, env=env, start_new_session=True, **quiet
    )
    (container / "pid").write_text(str(shell.pid))
    print(container.name.removeprefix("container-"))


def find(wanted):
    for container in FOLDER.glob("container-*"):
        if wanted in (container.name.removeprefix("container-"), (container / "name").read_text()):
            return container
    sys.exit(f"Error response from daemon: No such container: {wanted}")


def main():
    verb, *args = sys.argv[1:]
    with (FOLDER / "docker.jsonl").open("a") as file:
        file.write(json.dumps(sys.argv[1:]) + "\n")
    if verb == "run":
        return run(args)
    container = find(args[-1])
    status, pid = container / "status", int((container / "pid").read_text())
    if verb == "inspect":
        state = {"Running": False, "ExitCode": int(status.read_text())} if status.exists() else {"Running": True}
        print(json.dumps([{"State": state | {"Pid": pid if state["Running"] else 0}}]))
    elif verb == "rm":
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGTERM)
        container.rename(container.with_name(f"removed-{container.name}"))
    else:
        with (container / "log").open() as log:
            ended = False
            while not ended:
                ended = status.exists() or not container.exists()
                print(log.read(), end="", flush=True)
                time.sleep(0.05)
    return None


if __name__ == "__main__":
    main()
