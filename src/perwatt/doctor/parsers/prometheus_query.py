"""An answer of Prometheus' query API, read as the scrapes that it came from."""

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

from perwatt.doctor.parsers.gathered import Gathered
from perwatt.doctor.parsers.scrapes import DcgmScrapes, Scrapes


def is_query_answer(document: dict[str, Any]) -> bool:
    return isinstance(data := document.get("data"), dict) and data.get("resultType") in ("matrix", "vector")


def read_query_answer(document: dict[str, Any], gathered: Gathered) -> None:
    scrapes: defaultdict[tuple[str, float], list[str]] = defaultdict(list)
    for series in result if isinstance(result := document["data"].get("result"), list) else ():
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            labels = dict(series["metric"])
            name, server = labels.pop("__name__"), str(labels.get("pod") or labels.get("instance") or "")
            named = ",".join(f"{key}={json.dumps(str(value), ensure_ascii=False)}" for key, value in labels.items())
            for t_s, value in series.get("values") or [series["value"]]:
                scrapes[server, float(t_s)].append(f"{name}{{{named}}} {float(value)}")
    gathered.broken = "it holds no series that perwatt knows. Query them by name, with no function around them"
    engines, gpus = Scrapes(gathered), DcgmScrapes(gathered)
    for (server, t_s), lines in sorted(scrapes.items()):
        engines.read("\n".join(lines), t_s, server)
        gpus.read("\n".join(lines), t_s)
    engines.close()
