"""Group accuracies, MABA and SBA, from saved predictions. Values are in percent or points.

docs/metrics.md gives the definitions. Nothing here imports PyTorch.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gmbm_utils.errors import InputError, check_choice, option

MabaVariant = Literal["base", "min_support", "weighted", "base_variance", "min_support_variance"]

UNKNOWN = -1  # the code of an attribute that is not known for a row
MIN_SUPPORT = 5
TINY_GROUP = 10  # rows
MOST_ATTRIBUTES = 10  # whose every subset is scored
MOST_SUBSETS = 2**MOST_ATTRIBUTES - 1
MOST_WORK = 20_000_000  # subsets of attributes times distinct rows
_Z = 1.959964  # 95%
_PLAIN_SKEW = 0.2  # the correlation of a class and an attribute, if each has two values


def wilson(correct: ArrayLike, n: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The 95% Wilson interval of an accuracy, in percent."""
    k, n = np.asarray(correct, float), np.asarray(n, float)
    centre, half = k + _Z**2 / 2, _Z * np.sqrt(k * (n - k) / n + _Z**2 / 4)
    low, high = (100 * bound / (n + _Z**2) for bound in (centre - half, centre + half))
    return low.clip(0, 100), high.clip(0, 100)


def mean_with_interval(cells: pd.DataFrame) -> tuple[float, float, float]:
    """The mean accuracy of independent cells, and its 95% interval from theirs (MOVER)."""
    if cells.empty:
        return math.nan, math.nan, math.nan
    accuracy = cells["accuracy"]
    below, above = (np.linalg.norm(cells[end] - accuracy) / len(cells) for end in ("low", "high"))
    return accuracy.mean(), accuracy.mean() - float(below), accuracy.mean() + float(above)


def conditional_entropy(labels: np.ndarray, values: np.ndarray) -> float:
    """H(Y | B) in bits. Near 0, the attribute alone gives the label away."""

    def entropy(*columns: np.ndarray) -> float:
        shares = np.bincount(group_ids(np.column_stack(columns))) / len(labels)
        return float(-(shares * np.log2(shares)).sum())

    return max(entropy(labels, values) - entropy(values), 0.0)


def attribute_subsets(k: int, max_order: int | None = None) -> list[tuple[int, ...]]:
    """The non-empty subsets of k attributes with at most `max_order` members."""
    orders = range(1, min(k, max_order or k) + 1)
    if sum(math.comb(k, order) for order in orders) > MOST_SUBSETS:
        raise InputError(
            f"{k} attributes make more than the limit of {MOST_SUBSETS:,} subsets. Name fewer, or "
            f"pass {option('max_order', 2)}."
        )
    return [subset for order in orders for subset in itertools.combinations(range(k), order)]


def affordable_order(attributes: int, rows: int) -> int | None:
    """The `max_order` for a caller that cannot choose one: none, or else each attribute alone."""
    is_small = attributes <= MOST_ATTRIBUTES and (2**attributes - 1) * rows <= MOST_WORK
    return None if is_small else 1


def unbiased_accuracy(labels: ArrayLike, predictions: ArrayLike, biases: ArrayLike) -> float:
    """Compute the mean accuracy over the cells of each attribute, in percent.

        mean_j mean_{class y, value v} accuracy where the label is y and attribute j is v

    A rare cell counts as much as a common one, and an empty one is left out.

    Parameters
    ----------
    labels, predictions : array-like of shape (n,)
        The true and the predicted classes, as numbers or text. Lists, arrays and tensors do.
    biases : array-like of shape (n,) or (n, k)
        The values of one attribute, or of k.

    Returns
    -------
    float
        From 0 to 100. Higher is better.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Tables 3 to 5.

    Examples
    --------
    Collect an epoch's answers, and score them once.

    >>> import torch
    >>> batch = torch.eye(2)[[0, 0, 0, 0]], torch.tensor([0, 0, 0, 1]), torch.tensor([0, 0, 0, 1])
    >>> model, loader = torch.nn.Identity(), [batch, batch]  # yours
    >>> labels, predictions, biases = [], [], []
    >>> for inputs, y, b in loader:
    ...     labels.extend(y)
    ...     predictions.extend(model(inputs).argmax(1))
    ...     biases.extend(b)
    >>> unbiased_accuracy(labels, predictions, biases)  # plain accuracy is 75
    50.0
    """
    coded = _outcomes(labels, predictions, biases)
    return float(np.mean([coded.attribute(j)["unbiased"] for j in range(coded.biases.shape[1])]))


def conflicting_accuracy(
    labels: ArrayLike,
    predictions: ArrayLike,
    biases: ArrayLike,
    train_labels: ArrayLike,
    train_biases: ArrayLike,
) -> float:
    """Compute the mean accuracy over the cells that go against a shortcut, in percent.

        as `unbiased_accuracy`, over the cells with P(v | y) <= P(v) in the training rows

    Parameters
    ----------
    labels, predictions : array-like of shape (n,)
        The true and the predicted classes, as numbers or text. Lists, arrays and tensors do.
    biases : array-like of shape (n,) or (n, k)
        The values of one attribute, or of k.
    train_labels, train_biases : array-like
        The same for the training rows. Named columns are matched by name.

    Returns
    -------
    float
        From 0 to 100, or NaN if no row conflicts. Higher is better.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025, Tables 4 and 5.

    Examples
    --------
    >>> training = [0, 0, 1, 1], ["land", "land", "water", "water"]
    >>> conflicting_accuracy([0, 0, 1], [0, 1, 1], ["land", "water", "land"], *training)
    50.0
    """
    coded = _outcomes(labels, predictions, biases, (train_labels, train_biases))
    each = [coded.attribute(j)["conflicting"] for j in range(coded.biases.shape[1])]
    return float(pd.Series(each).mean())


def sba(labels: ArrayLike, predictions: ArrayLike, biases: ArrayLike) -> float:
    """Compute Scaled Bias Amplification, in points.

        100 mean_{g, m} |share predicted as g - share that is g| / sqrt(N_m + 1)

    The shares are those of class g among the N_m rows with m, one combination of values of
    some attributes. It shrinks as N grows, so compare it only on the same rows.

    Parameters
    ----------
    labels, predictions : array-like of shape (n,)
        The true and the predicted classes, as numbers or text. Lists, arrays and tensors do.
    biases : array-like of shape (n,) or (n, k)
        The values of one attribute, or of k.

    Returns
    -------
    float
        0 or more. Lower is better.

    References
    ----------
    Dwivedi, Kumar and Kurmi, ECAI 2025.

    Examples
    --------
    >>> sba([0, 1], [0, 1], ["a", "b"])
    0.0
    >>> round(sba([0, 0, 1], [0, 0, 0], ["a", "a", "a"]), 2)
    16.67
    """
    coded = _outcomes(labels, predictions, biases)
    terms = []
    for subset in coded.subsets:
        members = group_ids(coded.biases[:, subset])
        shape = (members.max() + 1, coded.classes)
        actual = cross_counts(members, coded.labels, shape)
        predicted = cross_counts(members, coded.predictions, shape)
        n = actual.sum(1, keepdims=True)
        terms.append(np.abs(predicted / n - actual / n) / np.sqrt(n + 1))
    return 100 * float(np.concatenate(terms).mean())


@dataclass(frozen=True)
class Outcomes:
    """Predictions beside the truth, as integer codes; optionally the training labels too."""

    labels: np.ndarray
    predictions: np.ndarray
    biases: np.ndarray  # [n, k]; a row is left out wherever an attribute of it is UNKNOWN
    classes: int
    train_labels: np.ndarray | None = None
    train_biases: np.ndarray | None = None
    max_order: int | None = None

    @cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct (label, prediction, biases) rows, with their test and training counts."""
        columns = [self.labels, self.predictions, *self.biases.T]
        if self.train_labels is not None and self.train_biases is not None:
            train = [self.train_labels, self.train_labels, *self.train_biases.T]
            columns = list(map(np.concatenate, zip(columns, train, strict=True)))
        ids = ids_of_columns(columns)
        n = len(self.labels)
        size = ids.max() + 1
        test_counts, train_counts = (
            np.bincount(part, minlength=size) for part in (ids[:n], ids[n:])
        )
        first = _representatives(ids)
        return (
            np.column_stack([x[first] for x in columns]).astype(np.int64),
            test_counts,
            train_counts,
        )

    def _rows_knowing(self, attributes: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`_rows`, with no count for those in which one of `attributes` is unknown."""
        rows, test, train = self._rows
        known = (rows[:, 2:][:, list(attributes)] != UNKNOWN).all(1)
        return rows, test * known, train * known

    def cells(self, attributes: Sequence[int]) -> pd.DataFrame:
        """Accuracy in each non-empty (label, values of `attributes`) cell.

        A cell is conflicting unless its values are more common within its label than overall, in
        the training data or, without those, in these rows. If these cannot show it, none is.
        """
        rows, test, train = self._rows_knowing(attributes)
        values = rows[:, 2:][:, list(attributes)]
        value_ids = group_ids(values - UNKNOWN)
        labels = rows[:, 0]
        ids = refine_groups(labels, value_ids)
        first = _representatives(ids)
        reference = test if self.train_labels is None else train
        expected = (
            np.bincount(labels, reference)[labels] * np.bincount(value_ids, reference)[value_ids]
        )
        columns = {
            "label": labels[first],
            **{f"value_{j}": x for j, x in zip(attributes, values[first].T, strict=True)},
            "n": np.bincount(ids, test).astype(int),
            "correct": np.bincount(ids, test * (labels == rows[:, 1])).astype(int),
            "n_train": np.bincount(ids, train).astype(int),
            "conflicting": np.bincount(ids, reference) * reference.sum() <= expected[first],
        }
        columns["conflicting"] &= self.shows_conflicts(attributes)
        cells = {name: column[columns["n"] > 0] for name, column in columns.items()}
        low, high = wilson(cells["correct"], cells["n"])
        accuracy = 100 * cells["correct"] / cells["n"]
        return pd.DataFrame(cells | {"accuracy": accuracy, "low": low, "high": high})

    def shows_conflicts(self, attributes: Sequence[int]) -> bool:
        """Whether the rows can tell which cells conflict, as a balanced test set cannot.

        Without training rows, it takes Pearson's chi-squared test at about 1%, or a plain skew.
        """
        if self.train_labels is not None or not len(attributes):
            return True
        rows, counts, _ = self._rows_knowing(attributes)
        rows, counts = rows[counts > 0], counts[counts > 0]
        labels, values = group_ids(rows[:, :1]), group_ids(rows[:, 2:][:, list(attributes)])
        if not (freedom := labels.max(initial=0) * values.max(initial=0)):
            return False
        ids, n = refine_groups(labels, values), counts.sum()
        margins = np.bincount(labels, counts)[labels] * np.bincount(values, counts)[values]
        chi_squared = n * (counts @ (np.bincount(ids, counts)[ids] / margins) - 1)
        critical = freedom + 4 * math.sqrt(2 * freedom)
        return bool(chi_squared > min(critical, _PLAIN_SKEW**2 * n * freedom))

    @cached_property
    def subsets(self) -> list[tuple[int, ...]]:
        return attribute_subsets(self.biases.shape[1], self.max_order)

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """Counts of the (class g, member m) pairs, but for those whose every count is 0.

        `n` and `n_train` are the member's totals, and `leads` marks one pair of each member.
        """
        rows = self._rows[0]
        if self.max_order != 1 and len(self.subsets) * len(rows) > MOST_WORK:
            raise InputError(
                f"{len(self.subsets):,} subsets of attributes over {len(rows):,} distinct rows "
                f"pass the limit of {MOST_WORK:,}. Name fewer attributes or set a lower "
                f"{option('max_order')}."
            )
        tables = []
        none = np.zeros(len(rows))
        for number, subset in enumerate(self.subsets):
            _, test, train = self._rows_knowing(subset)
            # Each distinct row counts twice: under its label, then under its prediction.
            members = np.tile(group_ids(rows[:, 2:][:, subset] - UNKNOWN), 2)
            classes = np.concatenate([rows[:, 0], rows[:, 1]])
            ids = refine_groups(members, classes)
            first = _representatives(ids)
            member = members[first]
            actual, predicted, trained = (
                np.bincount(ids, np.concatenate(halves))
                for halves in ((test, none), (none, test), (train, none))
            )
            columns = {"subset": number, "row": first % len(rows), "label": classes[first]}
            columns |= {"actual": actual, "predicted": predicted, "train": trained}
            columns |= {"n": np.bincount(member, actual)[member]}
            columns |= {"n_train": np.bincount(member, trained)[member]}
            table = pd.DataFrame(columns | {"leads": np.diff(member, prepend=-1) > 0})
            tables.append(table[table["n"] > 0])
        pairs = pd.concat(tables, ignore_index=True)
        gap = 100 * (pairs["predicted"] - pairs["actual"]) / pairs["n"]
        delta = 100 * (pairs["predicted"] / pairs["n"] - pairs["train"] / pairs["n_train"])
        return pairs.assign(gap=gap, scaled_gap=gap / np.sqrt(pairs["n"] + 1), delta=delta)

    def member(self, subset: int, row: int) -> dict[int, int]:
        """The attribute values behind a row of `pairs`, by attribute number."""
        return {j: int(self._rows[0][row, 2 + j]) for j in self.subsets[subset]}

    def sba(self) -> dict[str, float]:
        """`sba` from `pairs`, the variance of its signed terms, and the size-free mean gap."""
        if not self.biases.shape[1]:
            return dict.fromkeys(("sba", "sba_variance", "mean_gap"), math.nan)
        pairs = self.pairs
        size = self.classes * pairs["leads"].sum()
        return {
            "sba": _ratio(pairs["scaled_gap"].abs().sum(), size),
            "sba_variance": _variance(pairs["scaled_gap"], size),
            "mean_gap": _ratio(pairs["gap"].abs().sum(), size),
        }

    def maba(self, convention: str) -> dict[str, float]:
        """The three variants in the "paper" or the "release" convention."""
        if convention not in ("paper", "release"):
            raise InputError(f"MABA's convention is paper or release, not {convention!r}.")
        if self.train_labels is None:
            raise InputError(
                "MABA compares with the training data. Give its labels and attributes."
            )
        pairs = self.pairs[self.pairs["n_train"] > 0]
        delta, train, n_train = pairs["delta"], pairs["train"], pairs["n_train"]
        members = pairs["leads"].sum()
        if convention == "paper":
            base, supported = delta[train * self.classes > n_train], delta[train > MIN_SUPPORT]
            counted, divisors = len(base), (members, members)
            weighted = _ratio((train * delta.abs()).sum(), train.sum() * members)
        else:
            # The release compares a percentage with the fraction 1 / |G|.
            kept = (n_train >= MIN_SUPPORT) & (100 * train * self.classes > n_train)
            base, supported, counted = delta, delta[kept], self.classes * members
            divisors = (counted, len(supported))
            weighted = _ratio((n_train * delta.abs()).sum(), self.classes * train.sum())
        return {
            "base": _ratio(base.abs().sum(), divisors[0]),
            "base_variance": _variance(base, counted),
            "min_support": _ratio(supported.abs().sum(), divisors[1]),
            "min_support_variance": _variance(supported, len(supported)),
            "weighted": weighted,
        }

    def attribute(self, j: int) -> dict[str, float]:
        """Unbiased, conflicting and worst-group accuracy for attribute `j`, with intervals."""
        cells = self.cells([j])
        scores: dict[str, float] = {}
        for name, part in (("unbiased", cells), ("conflicting", cells[cells["conflicting"]])):
            names = (name, f"{name}_low", f"{name}_high")
            scores |= dict(zip(names, mean_with_interval(part), strict=True))
        return scores | {"worst_group": cells["accuracy"].min()}

    def summary(self) -> dict[str, float]:
        """The headline numbers. Unbiased and conflicting accuracy are means over the attributes.

        With no attribute, the groups are the classes.
        """
        every = range(self.biases.shape[1])
        joint = self.cells(every)["accuracy"]
        plain = {"unbiased": joint.mean(), "conflicting": math.nan}
        attributes = pd.DataFrame([self.attribute(j) for j in every] or [plain])
        return {
            "accuracy": 100 * float(np.mean(self.labels == self.predictions)),
            "unbiased": attributes["unbiased"].mean(),
            "conflicting": attributes["conflicting"].mean(),
            "worst_group": joint.min(),
            "group_mean": joint.mean(),
            **self.sba(),
        }


def maba(
    labels: ArrayLike,
    predictions: ArrayLike,
    biases: ArrayLike,
    train_labels: ArrayLike,
    train_biases: ArrayLike,
    *,
    variant: MabaVariant = "base",
    convention: Literal["release", "paper"] = "release",
) -> float:
    """Compute Multi-Attribute Bias Amplification against the training data, in points.

        100 mean_{g, m} |share predicted as g - share of g in training|

    The shares are as in `sba`. A test set that is mixed otherwise than the training set raises
    it, even for a perfect model.

    Parameters
    ----------
    labels, predictions : array-like of shape (n,)
        The true and the predicted classes, as numbers or text. Lists, arrays and tensors do.
    biases : array-like of shape (n,) or (n, k)
        The values of one attribute, or of k.
    train_labels, train_biases : array-like
        The same for the training rows. Named columns are matched by name.
    variant : {"base", "min_support", "weighted", "base_variance", "min_support_variance"}
        Over every pair (g, m); over those with 5 training rows; or weighted by their training
        rows. A variance is that of the signed differences.
    convention : {"release", "paper"}
        The authors' code computes the formula above. Their text counts only the pairs that are
        over-represented in training, and divides by the number of m.

    Returns
    -------
    float
        0 or more. Lower is better.

    References
    ----------
    Zhao, Andrews and Xiang, ICML 2023; Dwivedi, Kumar and Kurmi, ECAI 2025.

    Examples
    --------
    >>> maba([0, 1], [0, 0], ["a", "a"], train_labels=[0, 1], train_biases=["a", "a"])
    50.0
    """
    variants = _outcomes(labels, predictions, biases, (train_labels, train_biases)).maba(convention)
    check_choice("variant", variant, variants)
    return variants[variant]


def _outcomes(
    labels: ArrayLike, predictions: ArrayLike, biases: ArrayLike, training: Sequence[ArrayLike] = ()
) -> Outcomes:
    """Check what a user's loop collected, and number its values."""
    ys = [_as_table("labels", labels), _as_table("predictions", predictions)]
    bs = [_as_table("biases", biases)]
    if training:
        ys.append(_as_table("train_labels", training[0]))
        bs.append(_in_order_of(bs[0], _as_table("train_biases", training[1])))
    if any(y.shape[1] > 1 for y in ys):
        raise InputError(
            "Give one class a row. For logits or probabilities, take the argmax. Join a list of "
            "batches into one."
        )
    n = len(ys[0])
    fits = len(ys[1]) == len(bs[0]) == n and bs[-1].shape == (len(ys[-1]), bs[0].shape[1])
    if not fits:
        raise InputError(
            f"The shapes do not fit: labels {[len(y) for y in ys]}, biases {[b.shape for b in bs]}."
        )
    truth, answers, *trained = (set(y.iloc[:, 0].unique()) for y in ys)
    _check_same_classes("predictions", answers, truth.union(*trained))
    for found in trained:
        _check_same_classes("train_labels", found, truth)
    y, classes = pd.factorize(pd.concat(y.iloc[:, 0] for y in ys))
    columns = [pd.concat(b.iloc[:, j] for b in bs) for j in range(bs[0].shape[1])]
    b = np.column_stack([pd.factorize(column)[0] for column in columns])
    if training and not all(np.isin(column[:n], column[n:]).any() for column in b.T):
        raise InputError("An attribute shares no value with train_biases. Write both alike.")
    train: tuple[Any, Any] = (y[2 * n :], b[n:]) if training else (None, None)
    return Outcomes(y[:n], y[n : 2 * n], b[:n], len(classes), *train)


def _as_table(name: str, values: Any) -> pd.DataFrame:
    values = _without_tensors(values)
    if isinstance(values, list) and len(set(map(np.size, values))) > 1:
        raise InputError(f"The items of {name} differ in length. Join a list of batches into one.")
    frame = pd.DataFrame(values)
    if frame.empty or frame.isna().any(axis=None):
        raise InputError(f"{name} is empty, or has missing values. Drop those rows.")
    return frame


def _without_tensors(values: Any) -> Any:
    """Tensors are compared by identity, so each would be a class of its own."""
    if isinstance(values, dict):
        return {name: _without_tensors(column) for name, column in values.items()}
    if isinstance(values, list | tuple):
        return list(map(_without_tensors, values))
    if isinstance(values, pd.DataFrame | pd.Series):
        return values.map(_without_tensors) if np.any(values.dtypes == "O") else values
    is_numeric_array = isinstance(values, np.ndarray) and values.ndim and values.dtype != "O"
    if is_numeric_array or not hasattr(values, "tolist"):
        return values
    return values.tolist() if hasattr(values, "detach") else _without_tensors(values.tolist())


def _in_order_of(biases: pd.DataFrame, train: pd.DataFrame) -> pd.DataFrame:
    """Match columns by name, where the two tables share any."""
    if list(biases) == list(train) or not set(biases) & set(train):
        return train
    if set(biases) != set(train):
        raise InputError(f"biases has the columns {list(biases)}, and train_biases {list(train)}.")
    return train[list(biases)]


def _check_same_classes(name: str, found: set[Any], classes: set[Any]) -> None:
    strays = found - classes
    if any(isinstance(x, float | np.floating) and x % 1 for x in strays):
        raise InputError(f"The {name} hold fractions. Give classes, not scores.")
    is_renumbered = len(found) == len(classes) > 1 and set(range(len(found))) in (found, classes)
    if strays and (is_renumbered or (strays == found and len(found | classes) > 2)):
        ours, theirs = (", ".join(sorted(map(str, each))[:6]) for each in (found, classes))
        raise InputError(
            f"The {name} ({ours}) and the labels ({theirs}) do not name the classes alike. Give "
            "classes, not scores, and write both in one way."
        )


def _representatives(ids: np.ndarray) -> np.ndarray:
    """One position of each id."""
    positions = np.empty(ids.max() + 1, np.int64)
    positions[ids] = np.arange(len(ids))
    return positions


def _ratio(total: float, count: float) -> float:
    return float(total / count) if count else math.nan


def _variance(values: pd.Series, size: int) -> float:
    """The population variance of `values`, padded with zeros to `size`."""
    mean = _ratio(values.sum(), size)
    return _ratio(((values - mean) ** 2).sum() + (size - len(values)) * mean**2, size)


# Counting by group


def group_ids(columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of an [n, k] array of codes from 0, in sorted order."""
    ids = np.zeros(len(columns), np.int64)
    for column in columns.T:
        ids = refine_groups(ids, column)
    return ids


def ids_of_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """`group_ids` of columns that may hold UNKNOWN, with no copy of them all."""
    ids = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        ids = refine_groups(ids, column - UNKNOWN)
    return ids


def refine_groups(ids: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Split numbered groups by one more column. Renumbering each time avoids overflow."""
    keys = ids * (int(column.max(initial=0)) + 1) + column
    if not len(keys) or keys.min() < 0 or keys.max() > 8 * len(keys):
        return pd.factorize(keys, sort=True)[0]
    is_used = np.zeros(keys.max() + 1, bool)  # a table is several times as fast as hashing
    is_used[keys] = True
    return is_used.cumsum()[keys] - 1


def cross_counts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The contingency table of two arrays of codes."""
    flat = rows.astype(np.int64) * shape[1] + columns
    return np.bincount(flat, minlength=shape[0] * shape[1]).reshape(shape)
