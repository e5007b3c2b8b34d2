"""A SuperLink and its SuperNodes on loopback, and `flwr run` on them. For a guarded child."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from safl.errors import SaflError
from safl.experiments.assembly import Work
from safl.files import resource
from safl.privacy import require_guard
from safl.runtimes.guarded import Send, send_row
from safl.server.tables import ROUND_COLUMNS, read_csv
from safl.store.record import load_result

_HOST = "127.0.0.1"
_START_SECONDS = 120


class Federation:
    """With `simulated`, the SuperLink runs its nodes on Ray and needs no SuperNodes."""

    def __init__(self, num_clients: int, simulated: bool = False) -> None:
        require_guard()
        self._num_clients, self._simulated = num_clients, simulated
        self._home, port = Path.home(), _free_port()
        self._address = f"{_HOST}:{port}"
        os.environ["FLWR_SUPEREXEC_TASK_POLL_INTERVAL"] = "0.2"  # or each message waits up to 1 s
        os.environ.pop("FORCE_COLOR", None)  # Jupyter sets it, and flwr would colour its JSON
        flower_home = Path(os.environ["FLWR_HOME"])
        flower_home.mkdir(exist_ok=True)
        connection = {"default": "here", "here": {"address": self._address, "insecure": True}}
        (flower_home / "config.toml").write_text(tomli_w.dumps({"superlink": connection}))
        options = ["--disable-runtime-dependency-installation", *(["--simulation"] * simulated)]
        self._listen("flower-superlink", port, *options)
        # `flwr run` reads every file below its app, which in a checkout includes .venv.
        self._app = self._home / "app"
        only_source = shutil.ignore_patterns("__pycache__", "bundled")
        shutil.copytree(Path(__file__).parents[1], self._app / "safl", ignore=only_source)
        shutil.copy(resource("pyproject.toml"), self._app)

    def start_supernode(self, client: int) -> subprocess.Popen[bytes]:
        node_config = f"partition-id={client} num-partitions={self._num_clients}"
        options = ["--superlink", self._address, "--node-config", node_config]
        return subprocess.Popen(_command("flower-supernode", _free_port(), *options))

    def run(self, work: Work, out: Path, while_running: Callable[[], None]) -> None:
        """`flwr run`, to its end. It exits with 0 when the app fails, so the status is asked."""
        settings = work.experiment.settings() | {"out": str(out), "checked": True}
        config = {
            key: json.dumps(value) if isinstance(value, list | dict) else value
            for key, value in settings.items()
            if value is not None and key != "runtime"
        }
        config_file, log_file = self._home / "run-config.toml", self._home / "run.log"
        config_file.write_text(tomli_w.dumps(config))
        command = ["flwr", "run", str(self._app), "--stream", "--run-config", str(config_file)]
        if self._simulated:
            sizes = f"num-supernodes={self._num_clients} init-args-num-cpus={self._num_clients}"
            command += ["--federation-config", f"{sizes} client-resources-num-cpus=1"]
        with log_file.open("w") as log:
            running = subprocess.Popen(command, stdout=log, stderr=log)
        while running.poll() is None:
            while_running()
            time.sleep(0.25)
        if running.returncode or (status := _last_status()) != "finished:completed":
            tail = "\n".join(log_file.read_text(errors="replace").strip().splitlines()[-15:])
            cause = f"exit status {running.returncode}" if running.returncode else status
            raise SaflError(f"flwr run failed ({cause}). Its log ends:\n{tail}")

    def _listen(self, program: str, port: int, *options: str) -> None:
        process = subprocess.Popen(_command(program, port, *options))
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex((_HOST, port)) == 0:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"{program} did not start.")


def serve(works: list[Work], send: Send) -> None:
    """Sends (index, row) after each round, and (index, result)."""
    first = works[0].experiment
    federation = Federation(first.num_clients, simulated=first.runtime == "flwr-ray")
    for client in range(first.num_clients if first.runtime == "supernodes" else 0):
        federation.start_supernode(client)
    for index, work in enumerate(works):
        out = work.folder or Path.home() / f"run-{index}"
        look = _round_teller(out / "rounds.csv", partial(send_row, send, index))
        federation.run(work, out, look)
        look(has_ended=True)
        send((index, load_result(out)))


def _round_teller(table: Path, tell: Callable[[Any], None]) -> Callable[..., None]:
    told, version = 0, None

    def look(has_ended: bool = False) -> None:
        """The latest round waits for the next, as its evaluation is still out."""
        nonlocal told, version
        if table.exists() and (has_ended or version != table.stat().st_mtime_ns):
            version, rounds = table.stat().st_mtime_ns, read_csv(table, ROUND_COLUMNS)
            for row in rounds.iloc[told : None if has_ended else -1].to_dict("records"):
                told += 1
                tell(row)

    return look


def _command(program: str, port: int, *options: str) -> list[str]:
    return [program, "--insecure", "--host", _HOST, "--port", str(port), *options]


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return probe.getsockname()[1]


def _last_status() -> Any:
    listing = subprocess.run(["flwr", "list", "--format", "json"], capture_output=True, check=True)
    return max(json.loads(listing.stdout)["runs"], key=lambda run: run["pending-at"])["status"]
