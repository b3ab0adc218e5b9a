"""`gmbm bench`, for audits: whole processes on a million rows, beside one that only reads them."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from gmbm_utils.study.bench.timing import Step, in_turns

_ROWS = 1_000_000
_READ = "import sys, pandas; rows = pandas.read_csv(sys.argv[1])"
_METRIC_FRAME = f"""{_READ}
from fairlearn.metrics import MetricFrame
from sklearn.metrics import accuracy_score
MetricFrame(metrics=accuracy_score, y_true=rows.y, y_pred=rows.guess,
            sensitive_features=rows[["sex", "age", "site"]], control_features=rows.y).by_group
"""


def _write_table(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=rows)
    scores = expit(3 * labels - 1.5 + 1.3 * rng.normal(size=rows))
    columns = {
        "id": np.arange(rows),
        "y": labels,
        "guess": (scores > 0.5).astype(int),
        "score": scores,
    }
    attributes = {"sex": ["f", "m"], "age": [0, 1, 2], "site": list("ABCD")}
    columns |= {name: rng.choice(np.array(values), rows) for name, values in attributes.items()}
    pd.DataFrame(columns).round(6).to_csv(path, index=False)


def _process(*arguments: str) -> Step:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def audit_bench(scale: float = 1.0) -> dict[str, float | None]:
    """Time an audit, and fairlearn, against pandas reading the table.

    Fairlearn gives accuracy by group alone, with no interval. It is None if not installed.
    """
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "rows.csv")
        _write_table(table, max(1000, round(_ROWS * min(scale, 1))))
        audit = [
            "-m",
            "gmbm_utils",
            "audit",
            str(table),
            "--label=y",
            "--bias=sex",
            "--bias=age",
            "--bias=site",
        ]
        steps = {
            "read": _process("-c", _READ, str(table)),
            "audit": _process(*audit, "--prediction=guess"),
            "audit_of_scores": _process(*audit, "--score=score"),
        }
        if find_spec("fairlearn"):
            steps["metric_frame"] = _process("-c", _METRIC_FRAME, str(table))
        seconds = in_turns(steps, torch.device("cpu"), max(1, round(3 * scale)), 1)
    return {
        f"{name}_seconds_over_read_csv": seconds[name] / seconds["read"] if name in steps else None
        for name in ("audit", "audit_of_scores", "metric_frame")
    }
