"""Worker processes that never outlive the program that started them."""

import gc
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
from joblib.externals.loky import get_reusable_executor, process_executor

_IDLE_SECONDS = 300
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# Or glibc returns each batch's memory to the system, and the next batch faults it in again.
_KEEP_MEMORY = dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(2**28))
# A pool with another environment replaces the running one.
_generation = {"SAFL_WORKERS_SINCE": str(time.time())}
_latest = {"workers": 0}


def worker_pool(workers: int) -> Executor:
    """The program's one pool, whose processes stay warm between uses."""
    _latest["workers"] = workers
    return get_reusable_executor(
        workers,
        timeout=_IDLE_SECONDS,
        initializer=_prepare_worker,
        initargs=(os.getpid(),),
        env=_ONE_THREAD | _KEEP_MEMORY | _generation,
    )


def helper_pool(workers: int) -> Executor:
    """For work in which this process takes part. A warm pool with one more is kept as it is."""
    return worker_pool(workers - (_latest["workers"] != workers))


def preload(module: str) -> None:
    """A job for a worker, which could not send the module itself back."""
    import_module(module)


def forget_edited(modules: Iterable[str]) -> None:
    """Have new workers replace those that may hold an earlier text of one of these modules."""
    files = filter(None, (getattr(sys.modules[name], "__file__", None) for name in modules))
    edits = [Path(file).stat().st_mtime for file in files if Path(file).exists()]
    if max(edits, default=0) > float(_generation["SAFL_WORKERS_SINCE"]):
        _generation["SAFL_WORKERS_SINCE"] = str(time.time())


def spread[Result](
    function: Callable[[Any], Result], items: Sequence[Any], workers: int
) -> Iterator[tuple[int, Result]]:
    """Each item's index and result, as they finish. With one worker, they run in this process."""
    if workers == 1 or len(items) <= 1:
        yield from enumerate(map(function, items))
        return
    pool: Any = worker_pool(workers)
    waiting = {pool.submit(function, item): index for index, item in enumerate(items)}
    try:
        for future in as_completed(waiting):
            yield waiting.pop(future), future.result()
    finally:
        if waiting:  # after Ctrl-C or an error, the others could run for hours
            pool.shutdown(wait=False, kill_workers=True)


def _prepare_worker(parent_pid: int) -> None:
    # loky would replace a worker that grows by 300 MB, as one does that loads torch or data.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    collect_garbage_rarely()
    exit_with(parent_pid)


def collect_garbage_rarely() -> None:
    """For safl's own processes. Otherwise a fifth of their imports' time goes into that."""
    gc.set_threshold(100_000)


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
