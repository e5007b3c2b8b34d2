"""FedAvg in pfl-research."""

import asyncio
import time
from functools import partial

import torch
import work
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch.nn.functional import cross_entropy
from work import job

EVALUATION = NNEvalHyperParams(local_batch_size=200)


class Net(work.CNN):
    def loss(self, inputs, labels):
        return cross_entropy(self(inputs), labels)

    @torch.no_grad()
    def metrics(self, inputs, labels):
        correct = (self(inputs).argmax(1) == labels).sum().item()
        return {"accuracy": Weighted(correct, len(labels))}


class Testing(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        ((_, self.accuracy),) = model.evaluate(test, eval_params=EVALUATION)
        return False, Metrics()


class Algorithm(FederatedAveraging):
    def get_next_central_contexts(self, model, iteration, *arguments, **keywords):
        """pfl would also evaluate every client twice in its first round, which is not our work."""
        contexts, *rest = super().get_next_central_contexts(
            model, iteration, *arguments, **keywords
        )
        for context in contexts or ():
            object.__setattr__(context, "do_evaluation", False)
        return contexts, *rest


clients, test = dict(enumerate(map(list, work.shards()))), Dataset(list(work.load("test")))
net, testing = Net(), Testing()
local_sgd = partial(torch.optim.SGD, momentum=job.momentum)
model = PyTorchModel(net, local_sgd, torch.optim.SGD(net.parameters(), lr=1))
asyncio.set_event_loop(asyncio.new_event_loop())  # pfl expects Python to make one
began = time.perf_counter()
data = FederatedDataset.from_slices(clients, get_user_sampler("minimize_reuse", list(clients)))
Algorithm().run(
    NNAlgorithmParams(job.rounds, 10**6, train_cohort_size=len(clients), val_cohort_size=None),
    SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
    model,
    NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=job.learning_rate, local_batch_size=job.batch_size
    ),
    EVALUATION,
    callbacks=[testing],
)
rows = sum(len(labels) for _, labels in clients.values())
work.report(began, job.rounds * rows, testing.accuracy.overall_value)
