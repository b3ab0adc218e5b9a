"""The supplement's shift study on CelebA (its section 8): Tables S9 and S10, and Figure S2."""

from pathlib import Path

import numpy as np

from gmbm_utils.engine.datasets import celeba
from gmbm_utils.engine.datasets.photos import random_train_mask
from gmbm_utils.engine.training.runs import Run, outcomes
from gmbm_utils.metrics import group_ids
from gmbm_utils.study.results import DATA_ONLY, Entry, Key


def rebalanced_rows(groups: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` rows from each group."""
    rng = np.random.default_rng(0)
    chosen = [
        rng.permutation(np.flatnonzero(groups == group))[:most] for group in np.unique(groups)
    ]
    return np.sort(np.concatenate(chosen))


def compare_counts(train: np.ndarray, test: np.ndarray) -> dict[str, float]:
    from scipy import stats

    occurs = train + test > 0
    chi2 = stats.chi2_contingency([train[occurs], test[occurs]])
    return {
        "chi2": float(chi2.statistic),
        "p": float(chi2.pvalue),
        "kl_train_test": float(stats.entropy(train, test)),
        "kl_test_train": float(stats.entropy(test, train)),
    }


def table_entry(data: Path) -> Entry:
    """Table S9 and the group counts, from the attribute table alone.

    As in the paper, the custom set is drawn from the whole table, training rows included.
    """
    codes = celeba.attribute_table(data)[[celeba.TARGET, *celeba.ATTRIBUTES]].to_numpy().astype(int)
    groups, is_train = codes @ [4, 2, 1], random_train_mask(len(codes))
    n_train, n_test = int(is_train.sum()), int((~is_train).sum())
    sets = {
        "train": is_train,
        "original": ~is_train,
        "custom": rebalanced_rows(groups, n_test // 8),
    }
    counts = {name: np.bincount(groups[rows] % 4, minlength=4) for name, rows in sets.items()}
    values = {
        f"group_size:{group:03b}": n for group, n in enumerate(np.bincount(groups, minlength=8))
    }
    for name, four in counts.items():
        values |= {f"count_{name}:{pair:02b}": n for pair, n in enumerate(four)}
        if name != "train":
            values |= {f"{k}:{name}": v for k, v in compare_counts(counts["train"], four).items()}
    record = {"run": "attribute-table", "n_train": n_train, "n_test": n_test, "note": ""}
    return Entry(
        Key("celeba", None, DATA_ONLY, 0), {k: float(v) for k, v in values.items()}, record
    )


def measure(run: Run) -> dict[str, float]:
    """Table S10: one model's Δ on its test split, and on a rebalanced subset of that split."""
    groups = group_ids(np.column_stack([run["labels"], run["biases"]]))
    values = {}
    tests = {
        "original": np.arange(len(groups)),
        "custom": rebalanced_rows(groups, max(len(groups) // 8, 1)),
    }
    for name, rows in tests.items():
        scored = outcomes(run, rows)
        for pair in scored.pairs.dropna().itertuples():
            member = scored.member(pair.subset, pair.row)
            values[f"delta_{name}:{pair.label}-{member.get(0, 'any')}-{member.get(1, 'any')}"] = (
                pair.delta
            )
        values[f"shift_maba:{name}"] = scored.maba("release")["base"]
        values[f"shift_sba:{name}"], values[f"shift_n:{name}"] = scored.sba()["sba"], len(rows)
    return values
