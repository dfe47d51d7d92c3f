"""Each connection is an open file, and the usual soft limit of 1,024 is far below what a server can run at once."""

import resource

MOST = 1 << 20


def allow_many_open_files() -> int:
    """Raise this process's soft limit to its hard limit, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MOST if hard == resource.RLIM_INFINITY else min(hard, MOST)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted
