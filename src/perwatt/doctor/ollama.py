"""What a running Ollama says about itself. It has no /metrics."""

from msgspec.structs import replace

from perwatt.doctor.evidence import Evidence, Launch, Offload
from perwatt.doctor.processes import variables_of
from perwatt.gpu.server import local_server
from perwatt.net.http import address_of, ask


def with_ollama(evidence: Evidence, url: str, key: str | None) -> Evidence:
    """The evidence as it is, if the server is not Ollama."""
    address = address_of(url, key)
    if evidence.launch.engine or not (version := ask(address, "/api/version").get("version")):
        return evidence
    server = local_server(url)
    variables = {name: value for pid in (server.pids if server else ()) for name, value in variables_of(pid).items()}
    listed, offloads = ask(address, "/api/ps").get("models"), []
    for model in (each for each in listed if isinstance(each, dict)) if isinstance(listed, list) else ():
        size, on_gpu, context = (model.get(name) for name in ("size", "size_vram", "context_length"))
        if isinstance(size, int) and isinstance(on_gpu, int) and size > 0:
            offloads.append(Offload(gpu_share=on_gpu / size, text=f"{on_gpu / size:.0%} of the model is on the GPU"))
        if isinstance(context, int):  # A Modelfile or the GPU's size may have decided it.
            variables["OLLAMA_CONTEXT_LENGTH"] = str(context)
    launch = Launch(
        is_ollama=True, version=str(version), model=evidence.launch.model, variables=variables, started=True
    )
    return replace(evidence, launch=launch, offloads=offloads, metrics_hidden=False)
