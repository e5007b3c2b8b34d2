"""Worker processes that never outlive the program that started them."""

import os
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
from joblib import Parallel


def worker_pool(workers: int, **options: Any) -> Parallel:
    """A joblib pool. With one worker, jobs run in this process."""
    return Parallel(
        workers, batch_size=1, initializer=exit_with, initargs=(os.getpid(),), **options
    )


def exit_with(parent_pid: int) -> None:
    """End this process and its descendants once the parent is gone, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        kill_descendants(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def kill_descendants(pid: int) -> None:
    """Kill every process below `pid`, and no other, and wait until they are dead."""
    doomed = []
    with suppress(psutil.NoSuchProcess):
        doomed = psutil.Process(pid).children(recursive=True)
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 10
    while any(map(is_alive, doomed)) and time.monotonic() < deadline:
        time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
