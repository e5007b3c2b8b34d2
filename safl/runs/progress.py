"""The one progress bar, which worker processes can advance too."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tqdm import tqdm


def progress(title: str, total: float, delay: float = 0) -> tqdm:
    """A bar with the time left. It shows only after `delay` seconds."""
    layout = "{desc}: {percentage:3.0f}% |{bar:20}| {elapsed} so far, {remaining} left"
    return tqdm(desc=title, total=total, bar_format=layout, smoothing=0, delay=delay, mininterval=1)


@contextmanager
def shared_progress(
    title: str, work: list[float], steps: list[int]
) -> Iterator[list[Callable[..., None]]]:
    """A bar over jobs of so much `work` in so many `steps`. Yields each job's step function."""
    with tempfile.TemporaryDirectory() as folder, progress(title, sum(work)) as bar:
        tallies = [Path(folder, str(job)) for job in range(len(work))]
        for tally in tallies:
            tally.touch()
        finished = threading.Event()

        def follow() -> None:
            while not finished.wait(2):
                jobs = zip(work, steps, tallies, strict=True)
                done = sum(size * min(file.stat().st_size / max(n, 1), 1) for size, n, file in jobs)
                bar.update(done - bar.n)

        follower = threading.Thread(target=follow)
        follower.start()
        try:
            yield [partial(_add_marks, tally) for tally in tallies]
        finally:
            finished.set()
            follower.join()
        bar.n = bar.total


def _add_marks(tally: Path, count: int = 1) -> None:
    with tally.open("ab") as file:
        file.write(b"." * count)
