"""What PyTorch's datasets and loaders say of themselves: their rows, classes and normalisation."""

from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset
from torch.utils.data._utils.collate import default_collate, default_convert

from gmbm_utils.engine.core.notes import some
from gmbm_utils.errors import InputError


def loader_rows(loader: DataLoader) -> np.ndarray | None:
    """The dataset's rows that it yields. None if that is all of them, in whatever order."""
    if isinstance(loader.dataset, IterableDataset):
        return None
    is_own_batching = loader.batch_size is None and loader.batch_sampler is not None

    def drawn() -> list[int]:
        batches: Any = loader.batch_sampler if is_own_batching else [loader.sampler]
        # With no batch size, a sampler may yield whole lists of rows.
        return list(
            dict.fromkeys(int(x) for batch in batches for row in batch for x in np.ravel(row))
        )

    with torch.random.fork_rng(devices=[]):
        rows, again = drawn(), drawn()
    if set(rows) != set(again):
        raise InputError(
            "The DataLoader's sampler draws other rows each time, so it has no one set of rows. "
            "Give its dataset, or a Subset of that."
        )
    if len(rows) == len(loader.dataset):  # type: ignore[arg-type]
        return None
    # A shuffling sampler has no order of its own, but may keep the one that it was given.
    return np.array(rows if rows == again else getattr(loader.sampler, "indices", sorted(rows)))


def collate(loader: DataLoader, item: Any) -> Any:
    """One item as the loader yields it."""
    if loader.collate_fn in (default_collate, default_convert):
        return item
    if loader.batch_sampler is None:
        return loader.collate_fn(item)
    batch = loader.collate_fn([item])
    if isinstance(batch, Mapping):
        return {name: values[0] for name, values in batch.items()}
    is_fields = isinstance(batch, tuple | list) and len(batch) > 1
    return tuple(values[0] for values in batch) if is_fields else batch[0]


def is_indexed(data: Any) -> bool:
    is_stream = isinstance(data, IterableDataset)
    return not is_stream and isinstance(data, Sized) and hasattr(data, "__getitem__")


def class_names(data: Any, labels: Set[object]) -> Sequence[str] | None:
    """What the labels' numbers stand for, if the dataset says."""
    if isinstance(data, Subset):
        return class_names(data.dataset, labels)
    if isinstance(data, ConcatDataset):
        first, *others = (class_names(each, labels) for each in data.datasets)
        if any(first and names and names != first for names in others):
            raise InputError(
                f"The joined datasets number their classes differently: the first has "
                f"{some(first or ())}. Give them all the same classes."
            )
        return first if all(others) else None
    names = getattr(data, "classes", None)
    # After a target_transform, the labels are no longer places in `classes`.
    if not isinstance(names, list | tuple) or getattr(data, "target_transform", None):
        return None
    # Labels 0 and 1 beside 37 names are of some other target, unless its own `targets` have all.
    is_short = 1 < len(labels) < len(names) and labels == set(range(len(labels)))
    if is_short and len(np.unique(getattr(data, "targets", ()))) != len(names):
        return None
    return list(map(str, names)) if len(set(names)) == len(names) else None


def _parts(holder: Any, depth: int = 8) -> Iterator[Any]:
    """The datasets and transforms inside a dataset, and itself."""
    yield holder
    for name in ("dataset", "datasets", "transform", "transforms") if depth else ():
        inner = getattr(holder, name, None)
        for part in inner if isinstance(inner, list | tuple) else [inner]:
            if part is not None and not isinstance(part, str):
                yield from _parts(part, depth - 1)
    if isinstance(holder, torch.nn.Sequential):
        yield from holder


def normalisation(data: Any) -> tuple[Any, Any] | None:
    """The mean and deviation of its `Normalize`, if it has just one."""
    found = {
        repr((part.mean, part.std)): (part.mean, part.std)
        for part in _parts(data)
        if callable(part) and hasattr(part, "mean") and hasattr(part, "std")
    }
    return next(iter(found.values())) if len(found) == 1 else None


def metadata_fields(data: Any) -> Sequence[str]:
    """The names of the values in a WILDS dataset's third item."""
    return next(filter(None, (getattr(x, "metadata_fields", None) for x in _parts(data))), ())
