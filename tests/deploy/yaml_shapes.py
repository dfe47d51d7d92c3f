"""The same engine, as operators, charts and patches describe it."""

import textwrap

from tests.deploy import files

CONTAINER = "{name: llm, image: 'vllm/vllm-openai:v0.30.0', args: [org/M, --max-num-seqs=64]}"


def of_kind(kind, spec):
    return f"apiVersion: example.org/v1\nkind: {kind}\nmetadata: {{name: chat}}\nspec:\n{textwrap.indent(spec, '  ')}\n"


PATCH = of_kind(
    "Deployment", "template:\n  spec:\n    containers:\n    - {name: vllm, args: [org/M, --max-num-seqs=64]}"
)
WITH_DIFF = [
    of_kind("LeaderWorkerSet", f"group:\n  workerTemplate:\n    spec:\n      containers:\n      - {CONTAINER}"),
    of_kind("InferenceService", f"predictor:\n  containers:\n  - {CONTAINER}"),
    of_kind("HelmRelease", "values:\n" + textwrap.indent(files.HELM.replace(": M", ": org/M"), "  ")),
    PATCH,
    "{apiVersion: v1, kind: ConfigMap, metadata: {name: vllm}, data: {MODEL: org/other}}\n---\n"
    + of_kind("Client", "backend: vllm\nmodel: org/other")
    + "---\n"
    + of_kind("Pod", f"containers:\n- {CONTAINER}"),
]
RAY = """\
applications:
- import_path: ray.serve.llm:build_openai_app
  args:
    llm_configs:
    - model_loading_config: {model_id: chat, model_source: org/M}
      engine_kwargs: {max_num_seqs: 64, enforce_eager: False}
"""
WITHOUT_DIFF = [
    RAY,
    of_kind(
        "LLMInferenceService",
        "model: {uri: 'hf://org/M', name: chat}\ntemplate:\n  containers:\n"
        "  - {name: main, env: [{name: VLLM_ADDITIONAL_ARGS, value: --max-num-seqs 64}]}",
    ),
    of_kind("RayService", "serveConfigV2: |\n" + textwrap.indent(RAY, "  ")),
    of_kind("Application", "helm:\n  values: |\n" + textwrap.indent(files.HELM.replace(": M", ": org/M"), "    ")),
    of_kind("Model", "url: hf://org/M\nengine: VLLM\nargs: [--max-num-seqs=64]"),
    of_kind(
        "InferenceService",
        "predictor:\n  model:\n    modelFormat: {name: huggingface}\n"
        "    args: [--model_name=chat, --model_id=org/M, --max-num-seqs=64]",
    ),
    of_kind(
        "ServingRuntime",
        "containers:\n- {image: a/vllm, command: [vllm, serve], args: [--model=/mnt/models, --max-num-seqs=64]}",
    )
    + "---\n"
    + of_kind(
        "InferenceService", "predictor:\n  model: {runtime: chat, modelFormat: {name: vLLM}, storageUri: 'hf://org/M'}"
    ),
    "image: {repository: vllm/vllm-openai, tag: v0.30.0}\nmodel: {name: org/M}\nvllm: {maxNumSeqs: 64}\n",
    "image: {repository: vllm/vllm-openai, tag: v0.30.0}\ncommand: [vllm, serve, org/M, --max-num-seqs, '64']\n",
    "modelArtifacts: {uri: 'hf://org/M'}\ndecode:\n  containers:\n"
    "  - {name: vllm, image: a/b, modelCommand: vllmServe, args: [--max-num-seqs=64]}\n",
    of_kind("LeaderWorkerSet", f"leaderTemplate: {{spec: {{containers: [{CONTAINER}]}}}}\n")
    + f"  workerTemplate: {{spec: {{containers: [{CONTAINER.replace('64', '64, --headless')}]}}}}\n",
]


AUTOSCALED = files.DEPLOYMENT + (
    "---\n{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: ours}, spec: "
    "{scaleTargetRef: {name: chat}, metrics: [{pods: {metric: {name: vllm_num_requests_running}}}]}}\n"
)
