"""A stand-in dcgm-exporter."""

from tests.standins.server import Fault, scripted


def scrape(uuid="GPU-far", gpu=0, labels="", **values):
    named = f'gpu="{gpu}",UUID="{uuid}",modelName="NVIDIA L4",Hostname="worker"{labels}'
    return "".join(
        f"# TYPE DCGM_FI_DEV_{name} gauge\nDCGM_FI_DEV_{name}{{{named}}} {v}\n" for name, v in values.items()
    )


def exporter(text):
    return scripted(script=lambda seen: Fault(status=200, body=text().encode()) if seen.path == "/metrics" else None)
