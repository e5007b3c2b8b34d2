"""A model with its loss and accuracy, and what is known to be safe to do with it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from safl.errors import SaflError
from safl.learning import operations
from safl.learning.catalog import DatasetSpec
from safl.learning.examples import PADDING
from safl.learning.rewriting import rewritten
from safl.learning.tracing import known_graph
from safl.learning.watching import Watched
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
        if spec.vocabulary:  # a row's share of the loss depends on the others' padding
            self.is_by_row = self.can_stack = False

    def __call__(self, inputs: Tensor) -> Tensor:
        if faster := self._faster.get(self.module.training):
            return faster(inputs)
        return self.module(inputs.clone(memory_format=torch.contiguous_format))

    @cached_property
    def watched(self) -> Watched | None:
        """The faster forward pass, for a loop that may do anything to the model."""
        plain = partial(type(self.module).forward, self.module)
        return Watched.of(self.module, self._faster, plain) if self._faster else None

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
            classes = spec.vocabulary or len(spec.rows_per_class)
            is_usual = (spec.has_classes or spec.vocabulary) and not hasattr(self.module, "loss")
            if is_usual and (found := _classes_last(outputs, labels).shape[-1]) < classes:
                raise ValueError(f"it has {found} outputs for {classes} classes")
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
    if labels.ndim == 1:
        return cross_entropy(outputs, labels, reduction="none")
    scores = _classes_last(outputs, labels).flatten(0, -2)
    return _over_tokens(cross_entropy(scores, labels.flatten(), reduction="none"), labels)


def _usual_accuracy(outputs: Tensor, labels: Tensor) -> Tensor:
    if labels.is_floating_point():
        return labels * torch.nan
    if labels.ndim == 1:
        return outputs.argmax(1) == labels
    return _over_tokens(_classes_last(outputs, labels).argmax(-1) == labels, labels)


def _classes_last(outputs: Tensor, labels: Tensor) -> Tensor:
    """A language model has them last, and a convolution second."""
    if outputs.ndim != labels.ndim + 1:
        raise ValueError(
            f"targets of the shape {tuple(labels.shape)} need a score for each class of each "
            f"token, and it gives {tuple(outputs.shape)}. Give multi-hot targets as floats"
        )
    return outputs if outputs.shape[:-1] == labels.shape else outputs.movedim(1, -1)


def _over_tokens(values: Tensor, labels: Tensor) -> Tensor:
    """A value by row, whose mean is that over the batch's real tokens."""
    rows, tokens = len(labels), (labels != PADDING).sum().clamp(min=1)
    return values.reshape(rows, -1).sum(1) * rows / tokens
