"""A model with its loss and accuracy, and what is known to be safe to do with it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from safl.errors import SaflError
from safl.learning import operations
from safl.learning.catalog import DatasetSpec
from safl.learning.rewriting import rewritten
from safl.learning.tracing import known_graph
from safl.own_code.snapshot import Snapshot
from safl.virtual.execution import isolated

MISFITS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError, AttributeError)


class Network:
    """Use it only inside `with network.borrowed:`, after which the model is as it was built.

    `sample` and `labels` are a batch, on which the model must work.
    """

    def __init__(
        self, model: nn.Module, spec: DatasetSpec, sample: Tensor, labels: Tensor, fusing: bool
    ) -> None:
        self.module = model
        self.normalises_batches = any(
            isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()
        )
        self.borrowed: AbstractContextManager[None] = Snapshot(model)
        self._faster: dict[bool, Callable[[Tensor], Tensor]] = {}  # in training, and out of it
        self.is_known = self.is_by_row = self.can_stack = False
        with self.borrowed, isolated():
            self._check_fit(spec, sample, labels)
        with self.borrowed, isolated():
            self._find_faster_paths(sample, fusing)

    def __call__(self, inputs: Tensor) -> Tensor:
        if faster := self._faster.get(self.module.training):
            return faster(inputs)
        return self.module(inputs.clone(memory_format=torch.contiguous_format))

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return getattr(self.module, "loss", _usual_loss)(outputs, labels)

    def accuracy(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return getattr(self.module, "accuracy", _usual_accuracy)(outputs, labels)

    @torch.no_grad()
    def _check_fit(self, spec: DatasetSpec, sample: Tensor, labels: Tensor) -> None:
        try:
            self.module.eval()
            outputs = self(sample)
            self.loss(outputs, labels).float(), self.accuracy(outputs, labels).float()
            classes = len(spec.rows_per_class)
            is_usual = spec.has_classes and not hasattr(self.module, "loss")
            if is_usual and outputs.shape[1] < classes:
                raise ValueError(f"it has {outputs.shape[1]} outputs for {classes} classes")
        except MISFITS as error:
            raise SaflError(
                f"The model does not fit {spec.title}, whose batches have the shape "
                f"{('rows', *spec.input_shape)} and the type {sample.dtype}: {error}"
            ) from error

    def _find_faster_paths(self, sample: Tensor, fusing: bool) -> None:
        model = self.module
        training, testing = known_graph(model, True), known_graph(model, False)
        if training is None or testing is None:
            return
        self.is_known = True
        steps = {operations.name_of(node, model) for node in training.nodes}
        if "conv2d" in steps and sample.is_cpu:
            self._faster = {
                True: rewritten(training, model, fusing),
                False: rewritten(testing, model, fusing),
            }
        measures = [getattr(model, name) for name in ("loss", "accuracy") if hasattr(model, name)]
        if all(getattr(each, "__module__", "") == "safl.learning.models" for each in measures):
            with torch.no_grad():
                graphs = (training, testing)
                self.is_by_row = all(operations.keeps_rows_apart(g, model, sample) for g in graphs)
            self.can_stack = self.is_by_row and not steps & operations.DROPPING


def exactly(device: torch.device) -> AbstractContextManager[Any]:
    """By default cuDNN rounds convolutions to 10 bits, and sums in no fixed order."""
    if device.type != "cuda":
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def _usual_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    if labels.is_floating_point():
        return (outputs.reshape(labels.shape) - labels).square()
    return cross_entropy(outputs, labels, reduction="none")


def _usual_accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    return labels * torch.nan if labels.is_floating_point() else outputs.argmax(1) == labels
