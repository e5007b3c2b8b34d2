"""A child process for everything that starts Ray or Flower's servers.

It has the network guard of `safl.privacy`, a private home, and a log file in place of the
terminal. It ends with its parent, and takes every process that it started with it.
"""

import ipaddress
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import cloudpickle

from safl.errors import SaflError
from safl.files import cache_root
from safl.privacy import guarded_environment
from safl.processes import exit_with, kill_descendants

Send = Callable[[Any], None]


@contextmanager
def guarded(task: Callable[[Send], None], cluster: str | None = None) -> Iterator[Iterator[Any]]:
    """Runs `task(send)` in the child, and yields an iterator over what it sends."""
    ours, theirs = Pipe()
    # In /tmp, because Ray's socket paths may have only about 100 characters.
    with tempfile.TemporaryDirectory("", "safl-", "/tmp", ignore_cleanup_errors=True) as home:
        log_file = Path(home, "child.log")
        with log_file.open("w") as log, theirs:
            child = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                env=_environment(Path(home), cluster),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            ours.send_bytes(cloudpickle.dumps(task))
            yield _received(ours, log_file)
        finally:
            kill_descendants(child.pid)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            ours.close()


def _environment(home: Path, cluster: str | None) -> dict[str, str]:
    # An optional part of Jupyter that would cost each Ray process a second to import.
    (home / "rfc3987_syntax.py").write_text("raise ImportError\n")
    return guarded_environment(home, loopback=cluster is None or _is_loopback(cluster)) | {
        "PYTHONPATH": os.pathsep.join([str(home), *sys.path]),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "SAFL_CACHE_DIR": str(cache_root()),
    }


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _received(connection: Connection, log_file: Path) -> Iterator[Any]:
    while True:
        try:
            item = connection.recv()
        except EOFError, ConnectionError:
            tail = log_file.read_text(errors="replace")[-3000:]
            raise RuntimeError(f"The runtime's process ended early. Its log:\n{tail}") from None
        if item is StopIteration:
            return
        if isinstance(item, SaflError):
            raise item
        yield item


def _serve(descriptor: int, parent_pid: int) -> None:
    exit_with(parent_pid)
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    try:
        parent.recv()(parent.send)
        parent.send(StopIteration)
    except SaflError as error:
        parent.send(error)
    except BaseException:
        traceback.print_exc()
    finally:  # Flower's threads would otherwise keep this process alive
        kill_descendants(os.getpid())
        os._exit(0)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))


def send_row(send: Send, index: int, row: dict[str, float]) -> None:
    send((index, row))
