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
    """Kill every process below `pid`, and no other."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
