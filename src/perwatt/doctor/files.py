"""Files and folders as evidence. Formats are told by content, line by line, so one paste may hold several."""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from msgspec import Struct, field
from msgspec.structs import replace

from perwatt.doctor.evidence import Evidence
from perwatt.doctor.parsers.bench_serve import BenchSummary
from perwatt.doctor.parsers.documents import MOST_CHARACTERS, Documents
from perwatt.doctor.parsers.failures import Failures
from perwatt.doctor.parsers.gathered import Gathered, Reader
from perwatt.doctor.parsers.known_lines import KnownLines
from perwatt.doctor.parsers.loose_lines import LooseLines
from perwatt.doctor.parsers.pasted_command import PastedCommand, read_deployment
from perwatt.doctor.parsers.rocm_smi import RocmSmi
from perwatt.doctor.parsers.rows import Rows
from perwatt.doctor.parsers.scrapes import DcgmScrapes, Scrapes
from perwatt.doctor.parsers.sglang_log import SglangLog
from perwatt.doctor.parsers.smi_query import QueryText, QueryXml
from perwatt.doctor.parsers.smi_table import SmiTable
from perwatt.doctor.parsers.vllm_log import VllmLog
from perwatt.doctor.results import run_file_evidence
from perwatt.net.http import as_object
from perwatt.records.errors import InputError

MOST_FILE_CHARACTERS = 2 << 30
MOST_FILES = 10_000
LONGEST_WRAPPER = 2000
DEPLOYMENT_LINES = 20_000
# Colours, and the marks with which a forum or a mail quotes.
_DECORATION = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|^(?:> ?)+")
# What people type after a value: `50 us  ### <--- is this a lot?`. SGLang's `, #queue-req: 3` is no remark.
_MARKS = re.compile(r"[#<←⬅👈]|// ")
_REMARK = re.compile(r"(?<=[\w%°\]|)])[ \t]{0,200}(?:[ \t](?:#+(?![\w -]{1,20}: \d)|//\s|<[<=])|<-|[←⬅👈]).*")
_FORMATS = (
    "the output of nvidia-smi or rocm-smi, a power log, a /metrics or dcgm-exporter scrape, the log of vLLM, SGLang, "
    "llama.cpp or Ollama, a launch command or deployment file, or a result of `vllm bench serve` or perwatt"
)


class Reading(Struct):
    machines: list[Evidence] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_paths(paths: Sequence[Path]) -> Reading:
    """The files describe one machine together, and each folder is a machine of its own."""
    reading, loose = Reading(), []
    for path in dict.fromkeys(paths):
        if path.is_dir():
            _read_folder(path, reading, depth=0)
        else:
            loose.append(path)
    _read_machine("this machine" if reading.machines else "", loose, reading)
    return reading


def _read_folder(folder: Path, reading: Reading, depth: int) -> None:
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
        files, folders = [e for e in entries if e.is_file()], [e for e in entries if e.is_dir()]
    except OSError as error:
        reading.unreadable.append(f"{folder}: {error.strerror}.")
        return
    if folder / "study.json" in files and folder / "result.json" not in files:
        reading.unreadable.append(f"{folder}: its study did not finish. Resume it, or give one file from its runs/.")
        return
    if folder / "result.json" in files and (folder / "runs" in folders or folder / "study.json" in files):
        files, folders = [folder / "result.json"], []
    if not entries or len(entries) > MOST_FILES:
        reading.unreadable.append(f"{folder}: it holds {f'more than {MOST_FILES:,}' if entries else 'no'} files.")
        return
    name = folder.absolute().name
    _read_machine(str(folder) if any(m.machine == name for m in reading.machines) else name, files, reading)
    for inner in folders:
        if depth:
            reading.notes.append(f"{inner} was not read: only a folder's own folders are. Name it to read it.")
        else:
            _read_folder(inner, reading, depth + 1)


def _read_machine(name: str, files: Sequence[Path], reading: Reading) -> None:
    gathered = Gathered(name)
    for path in files:
        try:
            reading.sources.append(f"{path}: {', '.join(_read_file(path, gathered))}")
        except (InputError, OSError, EOFError, zlib.error) as error:
            reading.unreadable.append(f"{path}: {str(getattr(error, 'strerror', None) or error).rstrip('.')}.")
    if gathered.size > len(gathered.whole):
        reading.machines.append(gathered.evidence())
    reading.machines += (replace(machine, machine=machine.machine or name) for machine in gathered.whole)
    reading.notes += dict.fromkeys(gathered.host_gpus.notes)
    if len(gathered.benchmarks) > 1:
        reading.notes.append(f"Of {len(gathered.benchmarks)} benchmark results on one machine, the last was used.")


def _read_file(path: Path, gathered: Gathered) -> list[str]:
    """The formats that it held."""
    if path.name.endswith(".json.gz") and path.absolute().parent.name == "runs":
        gathered.whole.append(run_file_evidence(path.absolute()))
        return ["perwatt run"]
    gathered.broken = None
    with _open(path) as file:
        lines = _lines(file)
        head = list(islice(lines, DEPLOYMENT_LINES))
        if read_deployment(head, path, gathered):
            return ["deployment file"]
        return _read_lines(_cleaned(chain(head, lines)), path, gathered)


def _read_lines(lines: Iterable[str], path: Path, gathered: Gathered) -> list[str]:
    size = gathered.size
    readers: list[Reader] = [
        Documents(gathered, path), PastedCommand(gathered), QueryXml(gathered), SmiTable(gathered),
        DcgmScrapes(gathered), Scrapes(gathered), VllmLog(gathered), BenchSummary(gathered), QueryText(gathered),
        SglangLog(gathered), RocmSmi(gathered), Rows(gathered), LooseLines(gathered), KnownLines(gathered),
        Failures(gathered),
    ]  # fmt: skip
    used: dict[Reader, None] = {}
    current = readers[0]
    try:
        for line in lines:
            if not current.take(line) and (other := _offer(line, readers, current)):
                current = other
                used[other] = None
            elif not used and current is readers[0] and line.startswith("{"):
                used[current] = None
    finally:
        for reader in readers:
            reader.close()
    if gathered.size == size:
        raise InputError(gathered.broken or f"it holds no readings that perwatt knows. It reads {_FORMATS}.")
    return list(dict.fromkeys(reader.kind for reader in used))


def _offer(line: str, readers: Sequence[Reader], refused: Reader) -> Reader | None:
    return next((reader for reader in readers if reader is not refused and reader.take(line)), None)


def _open(path: Path) -> TextIO:
    if path.suffix == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="replace")
    return (Path("/dev/stdin") if str(path) == "-" else path).open(encoding="utf-8-sig", errors="replace")


def _lines(file: TextIO) -> Iterator[str]:
    characters = 0
    while line := file.readline(MOST_CHARACTERS):
        if not characters and "\0" in line:
            raise InputError("it is not text in UTF-8. If PowerShell wrote it, use `Out-File -Encoding utf8`.")
        characters += len(line)
        if len(line) == MOST_CHARACTERS or characters > MOST_FILE_CHARACTERS:
            raise InputError("it is over the limit of 2 GB, or of 64 MB a line. Give a part of it.")
        yield line


def _cleaned(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if line.startswith('{"'):
            line = _unwrapped(line) or "\n"
        if "\x1b" in line or line[0] == ">":
            line = _DECORATION.sub("", line)
        if _MARKS.search(line) and not line.lstrip().startswith(("#", '"', "{", "<")):
            line = _REMARK.sub("", line)
        # Tabs may be empty cells, at either end of a row.
        line = line.replace("\xa0", " ").strip(" \r\n\x1a\ufeff")
        if line and not line.isspace():
            yield line.strip() if line[0] == "\t" and "\t" not in line.strip() else line


def _unwrapped(line: str) -> str:
    """Docker, journald and JSON loggers wrap each line of a log."""
    if re.search(r'"(?:log|message|msg|MESSAGE)": ?"', line[:LONGEST_WRAPPER]):
        record = as_object(line.encode(errors="replace"))
        if text := next((record[key] for key in ("log", "message", "msg", "MESSAGE") if key in record), None):
            return f"{record.get('level') or record.get('levelname') or ''} {text}"
    return line
