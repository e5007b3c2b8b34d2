"""The example app in safl, and its own functions in a plain loop, each in a fresh process."""

import sys
import time

import torch

from safl.experiments.experiment import Experiment
from safl.files import resource
from safl.runs.runner import run

FOLDER, CLIENTS = resource("examples/torch-app"), 10
sys.path.insert(0, str(FOLDER))
from torch_app import task  # noqa: E402


def plain_loop(rounds, epochs):
    model = task.Net()
    for _ in range(rounds):
        start = {name: value.clone() for name, value in model.state_dict().items()}
        mean = dict.fromkeys(start, 0)
        for client in range(CLIENTS):
            model.load_state_dict(start)
            task.train(model, task.load_data(client, CLIENTS, 16)[0], epochs, 0.05)
            for name, value in model.state_dict().items():
                mean[name] += value / CLIENTS
        model.load_state_dict(mean)
        task.test(model, task.load_test_data())


def with_safl(rounds, epochs):
    config = {"num-server-rounds": rounds, "local-epochs": epochs}
    run(Experiment(app=FOLDER, app_config=config, num_clients=CLIENTS))


contender, threads, *size = sys.argv[1:]
torch.set_num_threads(int(threads))
torch.optim.SGD(task.Net().parameters())  # its first use loads a compiler
began = time.perf_counter()
{"plain": plain_loop, "safl": with_safl}[contender](*map(int, size))
print(time.perf_counter() - began)
