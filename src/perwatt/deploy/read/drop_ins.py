"""The drop-ins of a systemd unit, as systemd.unit(5) describes them."""

from pathlib import Path

# In each list, an earlier folder outranks a later one.
SYSTEM_FOLDERS = (
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
)
USER_FOLDERS = ("~/.config/systemd/user", "/etc/systemd/user", "~/.local/share/systemd/user", "/usr/lib/systemd/user")


def drop_ins(path: Path, instance: str) -> list[Path]:
    """In the order in which they apply. Of several with one name, only the first that is found counts."""
    prefix = path.stem.partition("@")[0]
    stems = [f"{prefix}@{instance}", f"{prefix}@"] if "@" in path.stem else [prefix]
    stems += [prefix[: at + 1] for at in reversed(range(len(prefix))) if prefix[at] == "-"]
    names = [*(f"{stem}{path.suffix}.d" for stem in stems), f"{path.suffix[1:]}.d"]
    found: dict[str, Path] = {}
    for folder in (parent / name for parent in _folders(path) for name in names):
        found = {file.name: file for file in folder.glob("*.conf")} | found
    return [found[name] for name in sorted(found)]


def _folders(path: Path) -> list[Path]:
    """Where systemd looks, if this file is installed. A copy elsewhere has only the drop-ins beside it."""
    for names in (SYSTEM_FOLDERS, USER_FOLDERS):
        folders = [Path(name).expanduser() for name in names]
        if any((folder / path.name).resolve() == path.resolve() for folder in folders):
            return folders
    return [path.parent]
