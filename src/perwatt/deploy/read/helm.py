"""A model in the Helm values of vLLM's production-stack, read as that chart's template turns it into a pod."""

import json
from pathlib import Path
from typing import Any

from perwatt.deploy.deployment import Deployment
from perwatt.deploy.places import shares_gpus
from perwatt.deploy.read import pod
from perwatt.deploy.read.definition import Written
from perwatt.deploy.read.rollout import autoscaler_steps, probe_steps
from perwatt.deploy.text.yaml_file import Place, YamlFile, yaml_file
from perwatt.deploy.text.yaml_spelling import Plain, block
from perwatt.inputs.words import fixed_word

_STARTUP_PROBE = {"initialDelaySeconds": 15, "periodSeconds": 10, "failureThreshold": 60}  # the chart's own
_KEYS = {
    "enable-chunked-prefill": "enableChunkedPrefill",
    "enable-prefix-caching": "enablePrefixCaching",
    "max-model-len": "maxModelLen",
    "dtype": "dtype",
    "tensor-parallel-size": "tensorParallelSize",
    "max-num-seqs": "maxNumSeqs",
    "gpu-memory-utilization": "gpuMemoryUtilization",
    "max-loras": "maxLoras",
}
_CACHING = "enablePrefixCaching"  # Any vllmConfig that lacks it turns prefix caching off.


class HelmModel(pod.PodDefinition):
    noun = "model"
    command_keys = (("vllmConfig", "extraArgs"),)

    @classmethod
    def names(cls, text: str, path: Path) -> dict[str, bool] | None:
        file = yaml_file(text)
        return dict.fromkeys(_models(file), True) or None

    @classmethod
    def documents(cls, text: str, path: Path) -> dict[str, object]:
        return {name: place[0] for name, place in _models(yaml_file(text)).items()}

    def read(self) -> None:
        file = self.file
        self.place = _models(file)[self.name]
        model, engine = file.get(self.place), file.get(self.place[:-2])
        self._probes = {"startupProbe": engine.get("startupProbe") or _STARTUP_PROBE}
        if "raySpec" in model and (model["raySpec"] or {}).get("enabled") != "false":
            self.obstacles.append("it runs on a Ray cluster of its own")
        if _uses_lmcache(model):
            self.obstacles.append("it runs with LMCache, whose other parts are in the cluster")
        program = "/opt/venv/bin/vllm" if model["repository"] == "lmcache/vllm-openai" else "vllm"
        words = [
            program,
            "serve",
            model["modelURL"],
            "--host",
            "0.0.0.0",
            "--port",
            engine.get("containerPort", "8000"),
        ]
        entry, extra = [fixed_word(word) for word in (*words, *_flags(model))], (*self.place, *self.command_keys[0])
        self.start_pod(*_pod(model, engine), entry, file.words(extra) if file.get(extra) else [])
        self.replicas = max(pod.count_of(self.file.get(place)) for place in self._count_places())

    def cautions(self, deployment: Deployment, start_s: float) -> list[str]:
        keda = self.file.get((*self.place, "keda")) or {}
        scaler = (
            autoscaler_steps("The model's `keda` autoscaler", keda, deployment) if keda.get("enabled") == "true" else []
        )
        return [*scaler, *(probe_steps(self._probes, start_s) if deployment.changes else [])]

    def with_own_words(self) -> str:
        if self.file.get((*self.place, "vllmConfig")):
            return super().with_own_words()
        return self.file.set((*self.place, "vllmConfig", _CACHING), True).text

    def with_flag_key(self, name: str, value: str | bool | None) -> str | None:
        if name not in _KEYS:
            return None
        place = (*self.place, "vllmConfig", _KEYS[name])
        if value is None:
            return (self.file.set(place, True) if place[-1] == _CACHING else self.file.remove(place)).text
        # The chart's schema wants numbers as numbers.
        return self.file.set(place, Plain(value) if str(value).replace(".", "", 1).isdecimal() else value).text

    def with_pace_files(self) -> Written:
        files = pod.pace_map(self.name, None)
        file = pod.with_pace_mount(self.file, (*self.place, "extraVolumeMounts"))
        file, steps = pod.with_pace_volume(file, (*self.place, "extraVolumes"), files["metadata"]["name"])
        name = f"{pod.PACE_VOLUME}.yaml"
        step = f"First create the pacing files' ConfigMap in the release's namespace: `kubectl apply -f {name}`"
        text = file.as_before_outside(self.place, self.file).text
        return Written(text, {name: block(files, "") + "\n"}, [step, *steps])

    def with_grace_period(self, seconds: int) -> Written:
        patch = json.dumps({"spec": {"template": {"spec": {"terminationGracePeriodSeconds": seconds}}}})
        step = (
            "The chart has no value for the grace period, so a drain is cut off after 30 s. Lengthen it with a "
            f"post-renderer, or with `kubectl patch deployment NAME -p '{patch}'`"
        )
        return Written(self.text, steps=[step])

    def with_gpu_count(self, count: int) -> str:
        limits = [(*self.place, "resources", key, pod.GPU) for key in ("requests", "limits")]
        return pod.with_gpu_counts(self.file, [(*self.place, "requestGPU"), *limits], count)

    def _count_places(self) -> list[Place]:
        scaled = self.file.get((*self.place, "keda", "enabled")) == "true"
        return [(*self.place, "replicaCount"), *([(*self.place, "keda", "minReplicaCount")] if scaled else [])]

    def with_replica_count(self, count: int) -> str:
        return pod.with_replica_counts(self.file, self._count_places(), self.replicas, count)

    def with_layout(self, deployment: Deployment) -> Written:
        steps = [f"{pod.OWN_BALANCING} The chart has a router of its own."]
        if deployment.router:
            steps = ["The chart has a router of its own, which can't take the router's settings. See router.yaml."]
        if len(deployment.replicas) == 1 or self.file.get((*self.place, "keda", "enabled")) == "true":
            return Written(self.text, steps=steps)
        file = self.file.set((*self.place, "replicaCount"), self.replicas * len(deployment.replicas))
        return Written(file.text, steps=[*steps, pod.SHARED_GPUS] if shares_gpus(deployment) else steps)


def _models(file: YamlFile) -> dict[str, Place]:
    """The values may stand inside another document, such as a HelmRelease."""
    lists = [(*place, "modelSpec") for place, _ in file.mappings() if place[-1] == "servingEngineSpec"]
    return {model["name"]: (*place, i) for place in lists for i, model in enumerate(file.get(place) or [])}


def _uses_lmcache(model: dict[str, Any]) -> bool:
    return (model.get("lmcacheConfig") or {}).get("enabled") == "true"


def _flags(model: dict[str, Any]) -> list[str]:
    switches = {"enableLoRA": "--enable-lora", "enableTool": "--enable-auto-tool-choice"}
    words = [flag for key, flag in switches.items() if model.get(key) == "true"]
    words += ["--tool-call-parser", model["toolCallParser"]] if model.get("toolCallParser") else []
    words += ["--chat-template", f"/templates/{model['chatTemplate']}"] if model.get("chatTemplate") else []
    config = {_CACHING: "false"} | model["vllmConfig"] if model.get("vllmConfig") else {}
    for flag, key in _KEYS.items():
        if key in config and flag.startswith("enable-"):
            words.append(f"--{flag}" if config[key] == "true" else f"--no-{flag}")
        elif key in config:
            words += [f"--{flag}", config[key]]
    for flag, key in (("--runner", "runner"), ("--convert", "convert"), ("--revision", "modelRevision")):
        words += [flag, value] if (value := config.get(key) or model.get(key)) else []
    if _uses_lmcache(model):
        words += ["--kv-transfer-config", json.dumps({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"})]
    return words


def _pod(model: dict[str, Any], engine: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    env: list[dict[str, Any]] = [{"name": "HF_HOME", "value": "/data" if "pvcStorage" in model else "/tmp"}]
    env += [{"name": name, "value": value} for name, value in (engine.get("configs") or {}).items()]
    for name, given in {"HF_TOKEN": model.get("hf_token"), "VLLM_API_KEY": engine.get("vllmApiKey")}.items():
        if isinstance(given, dict):
            env.append({"name": name, "valueFrom": {"secretKeyRef": {"name": given["secretName"]}}})
        elif given:
            env.append({"name": name, "value": given.replace("$", "$$")})
    has_shm = "tensorParallelSize" in (model.get("vllmConfig") or {})
    mounts = [*([{"name": "shm", "mountPath": "/dev/shm"}] if has_shm else []), *(model.get("extraVolumeMounts") or [])]
    limits = {"cpu": model.get("limitCPU"), "memory": model.get("limitMemory")}
    limits[model.get("requestGPUType") or pod.GPU] = model.get("requestGPU", "0")
    mounts += [{"name": "storage", "mountPath": "/data"}] if "pvcStorage" in model else []
    mounts += [{"name": "templates", "mountPath": "/templates"}] if model.get("chatTemplate") else []
    container = {
        "image": f"{model['repository']}:{model['tag']}",
        "env": [*env, *(engine.get("env") or []), *(model.get("env") or [])],
        "envFrom": [{"secretRef": model["envFromSecret"]}] if model.get("envFromSecret") else [],
        "resources": model.get("resources") or {"limits": limits},
        "volumeMounts": mounts,
    }
    return {"volumes": model.get("extraVolumes")}, container
