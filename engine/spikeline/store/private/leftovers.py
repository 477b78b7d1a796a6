"""What a killed server leaves behind: lock files, and processes that outlive it."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from spikeline.store.private.cluster import Cluster


def cluster_name(data: Path) -> str:
    """What the server's processes show in their titles. A copy of the directory gets another name."""
    status = data.stat()
    return f"spikeline-{status.st_dev:x}-{status.st_ino:x}"


def start_if_vacant(cluster: Cluster) -> bool:
    """Start the server, unless a process of an earlier one is still alive.

    Each of them inherits a lock on the data directory, so a free lock proves that Postgres's own lock
    files are stale. Postgres goes by the process id in them, and is misled by a zombie or a reused id.
    """
    if sys.platform == "win32":
        cluster.start()
        return True
    import fcntl

    descriptor = os.open(cluster.directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        for stale in (cluster.pid_file, *cluster.directory.glob(".s.PGSQL.*")):
            stale.unlink(missing_ok=True)
        cluster.start(inherited=(descriptor,))
        return True
    finally:
        os.close(descriptor)


def end_leftovers(data: Path) -> None:
    """Kill what remains of a server that no longer listens. A busy backend would run on to its query's end."""
    import psutil

    title = f"postgres: {cluster_name(data)}: "
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if not " ".join(process.cmdline()).startswith(title) or process.uids().real != data.stat().st_uid:
                continue
            # A postmaster has no title. It is still there if only its socket was deleted.
            parent = process.parent()
            if parent and parent.name() == "postgres" and parent.uids() == process.uids():
                parent.kill()
            process.kill()
