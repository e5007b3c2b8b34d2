"""The IID and Dirichlet splits as flwr-datasets partitioners, for use in any Flower app."""

from functools import cached_property

import numpy as np
from datasets import Dataset
from flwr_datasets.partitioner import IidPartitioner, Partitioner

from safl.errors import SaflError, unknown
from safl.learning.splits import Rows, dirichlet_rows

__all__ = ["DirichletPartitioner", "IidPartitioner"]


class DirichletPartitioner(Partitioner):
    """AFL-Sim's split by label. Give your batch size as `min_partition_size`.

    Where flwr-datasets' partitioner of this name gives up after 11 attempts, it makes up to 5,000,
    and then fills up the small shards.
    """

    def __init__(
        self,
        num_partitions: int,
        partition_by: str = "label",
        alpha: float = 0.5,
        min_partition_size: int = 32,
        seed: int = 42,
    ) -> None:
        super().__init__()
        if num_partitions < 1 or not 0 < alpha < np.inf:
            raise SaflError(f"num_partitions ({num_partitions}) and alpha ({alpha}) must exceed 0.")
        self._num_partitions = num_partitions
        self._partition_by = partition_by
        self._alpha = alpha
        self._min_partition_size = min_partition_size
        self._seed = seed

    @property
    def num_partitions(self) -> int:
        return self._num_partitions

    def load_partition(self, partition_id: int) -> Dataset:
        if not 0 <= partition_id < self._num_partitions:
            raise SaflError(
                f"partition_id {partition_id} is not in 0 to {self._num_partitions - 1}."
            )
        return self.dataset.select(self._rows[partition_id])

    @cached_property
    def _rows(self) -> list[Rows]:
        if (column := self._partition_by) not in self.dataset.column_names:
            raise unknown("column", column, self.dataset.column_names)
        values = self.dataset[column][:]
        if not all(
            isinstance(v, int | str) or (isinstance(v, float) and v.is_integer()) for v in values
        ):
            raise SaflError(
                f"A Dirichlet split needs one class for each row, and {column!r} has several, a "
                "quantity or none. Add a column with one class, such as the first, and split by it."
            )
        labels = np.array(values)
        return dirichlet_rows(
            labels, self._num_partitions, self._alpha, self._min_partition_size, self._seed
        )
