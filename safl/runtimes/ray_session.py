"""Flower's Ray simulation in a guarded child process that stays warm between runs."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path

import cloudpickle
import psutil

from safl.errors import SaflError
from safl.experiment import Experiment
from safl.learning.data import Data
from safl.privacy import guarded_ray_environment
from safl.processes import kill_descendants
from safl.runs.assembly import OnRound
from safl.server.tables import SemiAsyncResult

Play = Callable[[Experiment, Data | None, OnRound], SemiAsyncResult]


def check_memory(experiment: Experiment) -> None:
    """Each client is a process: about 0.25 GB, or 0.7 GB with torch."""
    needed = experiment.num_clients * (0.7 if experiment.train else 0.25)
    if needed > (available := psutil.virtual_memory().available / 1e9):
        raise SaflError(
            f"runtime=ray needs about {needed:.0f} GB for {experiment.num_clients} clients, and "
            f"{available:.0f} GB are free. Use fewer clients, or runtime=virtual."
        )


@contextmanager
def ray_session(num_clients: int) -> Iterator[Play]:
    """Yields a function that plays experiments of `num_clients`. Leaves no process behind."""
    ours, theirs = Pipe()
    # In /tmp, because Ray's socket paths may have only about 100 characters.
    with tempfile.TemporaryDirectory(
        prefix="safl-", dir="/tmp", ignore_cleanup_errors=True
    ) as home:
        log_file = Path(home, "server.log")
        arguments = map(str, [theirs.fileno(), num_clients, os.getpid()])
        with log_file.open("w") as log, theirs:
            child = subprocess.Popen(
                [sys.executable, "-m", "safl.runtimes.ray_server", *arguments],
                env=guarded_ray_environment(Path(home)) | _import_path(Path(home)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

        def play(experiment: Experiment, data: Data | None, on_round: OnRound) -> SemiAsyncResult:
            try:
                ours.send_bytes(cloudpickle.dumps((experiment, data)))
                while (answer := ours.recv()) is None:
                    on_round()
            except (EOFError, ConnectionError):
                tail = log_file.read_text(errors="replace")[-3000:]
                raise RuntimeError(f"The Ray simulation ended early. Its log:\n{tail}") from None
            if isinstance(answer, SaflError):
                raise answer
            return answer

        try:
            yield play
        finally:
            kill_descendants(child.pid)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            ours.close()


def _import_path(home: Path) -> dict[str, str]:
    """Ours, but hiding an optional part of Jupyter that costs each Ray process a second."""
    (home / "rfc3987_syntax.py").write_text("raise ImportError\n")
    return {"PYTHONPATH": os.pathsep.join([str(home), *sys.path])}
