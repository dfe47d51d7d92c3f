"""Deployment files in the shapes that people write. Each starts vLLM with the model M and --max-num-seqs 64."""

from pathlib import Path

from perwatt.deploy.deployment import INSTALLED, deployment_of
from perwatt.deploy.read.edits import rewritten
from perwatt.deploy.read.find import definition_at
from perwatt.records.gpu import Gpu
from perwatt.records.rig_facts import RigFacts
from perwatt.records.study import Target

GPUS = [Gpu(uuid=f"GPU-{i}", name="A10", host="here", index=i, max_power_limit_w=150) for i in range(2)]

COMPOSE_LIST = """\
# The chat model.
services:
  llm:
    image: vllm/vllm-openai:v0.30.0  # pinned
    container_name: chat
    ports: ["8001:8000"]
    environment:
      - HF_TOKEN=${HF_TOKEN}
    command:
      - M
      # Raised for the launch.
      - --max-num-seqs
      - "64"  # was 32
      - --enforce-eager  # until the graphs fit
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 2
              capabilities: [gpu]

  web:
    image: nginx
"""
COMPOSE_FOLDED = """\
services:
    llm:
        image: vllm/vllm-openai
        environment:
            VLLM_LOGGING_LEVEL: INFO
        command: >
            --model ${MODEL:-M}
            --enforce-eager
            --max_num_seqs ${SEQS:-64}
        volumes:
            - ./models:/models
"""
COMPOSE_LINE = "services:\n  llm:\n    image: vllm/vllm-openai\n    command: M --enforce-eager --max-num-seqs=64"
COMPOSE_FLOW = """\
services:
  llm: {image: vllm/vllm-openai, entrypoint: [vllm, serve], command: [M, '--max-num-seqs', '64', --enforce-eager]}
"""
COMPOSE_SHELL = """\
services:
  llm:
    image: example/runtime
    environment: {SEQS: "64"}
    entrypoint: ["/bin/bash", "-c"]
    command:
      - |
        set -e
        pip install extras  # it's needed
        exec vllm serve M \\
          --max-num-seqs "$${SEQS}" \\
          --enforce-eager 2>&1 | tee log
"""
COMPOSE_QUOTED_SHELL = """\
services:
  llm:
    image: example/runtime
    command: >-
      sh -c "vllm serve M
      --max-num-seqs 64
      --enforce-eager"
"""
COMPOSE_ANCHOR = """\
x-engine: &engine
  image: vllm/vllm-openai
  environment: &env
    NCCL_DEBUG: WARN
  volumes: [./cache:/cache]
  command: [M, --max-num-seqs, "64", --enforce-eager]
services:
  llm:
    <<: *engine
  other:
    <<: *engine
    environment: *env
"""
COMPOSE_OWN_ANCHOR = """\
services:
  llm: &first
    image: vllm/vllm-openai
    command: M --max-num-seqs 64 --enforce-eager
  other:
    <<: *first
    ports: ["8002:8000"]
"""
COMPOSE_EXTENDS = """\
services:
  other:
    image: vllm/vllm-openai
    command: M --max-num-seqs 64 --enforce-eager
  llm:
    extends: other
"""
DEPLOYMENT = """\
apiVersion: v1
kind: Service
metadata: {name: chat}
spec:
  selector: {app: chat}
  ports: [{port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
  namespace: models
spec:
  replicas: 1  # one is enough at night
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      containers:
      - name: logs
        image: busybox
      - name: llm
        image: vllm/vllm-openai:v0.30.0
        args: [
          "--model", "$(MODEL)",
          "--max-num-seqs", "64",
          "--enforce-eager"
        ]
        env:
        - name: MODEL
          value: M
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: hub, key: token}
        resources:
          limits:
            nvidia.com/gpu: 2
        volumeMounts:
        - {name: weights, mountPath: /weights}
      volumes:
      - name: weights
        persistentVolumeClaim: {claimName: model-store}
"""
STATEFUL_SET = """\
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: chat}
spec:
  serviceName: chat-pods
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      containers:
        - name: llm
          image: vllm/vllm-openai
          command: ["/bin/sh", "-c"]
          args:
            - "vllm serve M --max-num-seqs 64 --enforce-eager"
"""
POD = """\
apiVersion: v1
kind: Pod
metadata:
  name: chat
  labels: {app: chat}
spec:
  containers:
    - name: llm
      image: vllm/vllm-openai
      command:
        - bash
        - -c
        - >-
          export NCCL_DEBUG=WARN;
          python3 -m vllm.entrypoints.openai.api_server
          --model M
          --max-num-seqs 64
          --enforce-eager
"""
HELM = """\
servingEngineSpec:
  modelSpec:
  - name: llm
    repository: vllm/vllm-openai
    tag: v0.30.0
    modelURL: M
    replicaCount: 1
    requestCPU: 4
    requestMemory: 16Gi
    requestGPU: 2
    hf_token: {secretName: hub, secretKey: token}
    vllmConfig:
      maxNumSeqs: 64  # measured in May
      extraArgs: ["--enforce-eager"]
"""
UNIT = """\
[Unit]
Description=Chat

[Service]
Environment="NCCL_DEBUG=WARN" MODEL=M
ExecStart=/usr/bin/env vllm serve ${MODEL} \\
    --max-num-seqs 64 \\
# until the graphs fit
    --enforce-eager
Restart=always

[Install]
WantedBy=multi-user.target
"""
UNIT_SHELL = (
    "[Service]\nExecStart=/bin/bash -c '. /opt/env/activate && exec vllm serve M --max-num-seqs 64 --enforce-eager'\n"
)
UNIT_DOCKER = """\
[Service]
ExecStart=/usr/bin/env docker run --rm --name %n \\
  -e NCCL_DEBUG=WARN \\
  vllm/vllm-openai M --enforce-eager --max-num-seqs 64
"""
COMPOSE = [COMPOSE_LIST, COMPOSE_FOLDED, COMPOSE_LINE, COMPOSE_FLOW, COMPOSE_SHELL, COMPOSE_QUOTED_SHELL]
COMPOSE += [COMPOSE_ANCHOR, COMPOSE_OWN_ANCHOR, COMPOSE_EXTENDS]
MANIFESTS = [DEPLOYMENT, STATEFUL_SET, POD]
UNITS = [UNIT, UNIT_SHELL, UNIT_DOCKER]
ALL = [*COMPOSE, *MANIFESTS, HELM, *UNITS]
_SUFFIXES = {"[Container]": "container", "[Service]": "service", "#!/bin/sh\n": "sh"}
AWKWARD = 'it\'s "$HOME" ${X} $(Y) $$ 100% %h \\n `id`: #1,\n[ü]; & end'


def saved(folder: Path, text: str) -> str:
    """What --from takes for this file."""
    suffix = next((end for mark, end in _SUFFIXES.items() if mark in text), "yaml")
    (path := folder / f"chat.{suffix}").write_bytes(text.encode())
    return f"{path}:llm" if suffix == "yaml" else str(path)


def read(folder, text):
    return definition_at(saved(folder, text))


def changed(found, settings, gpus=GPUS):
    """The deployment under these settings, and the file that is written for it."""
    facts = RigFacts(engine="vllm", command=found.line, gpus=gpus)
    deployment = deployment_of(Target(command=found.line), facts, settings, INSTALLED)
    return deployment, rewritten(found, deployment)
