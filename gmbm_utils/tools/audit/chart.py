"""Which groups an audit's chart shows."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from gmbm_utils.tools.audit.figures import group_name
from gmbm_utils.tools.audit.model_scores import ModelScores

_LOWEST = 12
_FALLS = 5
_MOST_WITHOUT_A_RIGHT_ANSWER = 200  # the rest share one last row


def group_chart(main: ModelScores, models: Sequence[ModelScores]) -> dict[str, Any]:
    """The lowest groups and the best, the largest falls, and all that have no right answer."""
    ranked = main.ranked
    # Each model's cells, in the order of `ranked`.
    keys = pd.MultiIndex.from_frame(ranked[["view", "cell"]])
    marks = [
        pd.concat({i: model.cells(view) for i, view in enumerate(main.views)})
        .loc[keys]
        .reset_index(drop=True)
        for model in models
    ]
    chosen = set(ranked.index if len(ranked) <= _LOWEST + 4 else main.judged.index[:_LOWEST])
    chosen.add(main.judged.index[-1])
    for later in marks[1:]:
        falls = (marks[0]["accuracy"] - later["accuracy"]).loc[lambda x: x > 0]
        large = falls[~ranked["too_small"][falls.index]]
        # By points and by rows, so that neither tiny groups nor huge ones crowd the others out.
        for size in (falls, large, falls * ranked["n"][falls.index]):
            chosen |= set(size.nlargest(_FALLS).index)
    is_all_wrong = pd.concat([each["correct"] == 0 for each in marks], axis=1).any(axis=1)
    all_wrong = ranked["n"][is_all_wrong].sort_values(ascending=False, kind="stable")
    chosen |= set(all_wrong.index[:_MOST_WITHOUT_A_RIGHT_ANSWER])
    rest = all_wrong.drop(list(chosen), errors="ignore")
    rows = [
        {
            "name": group_name(main.schema, main.named(ranked.loc[i])),
            "n": ranked["n"][i],
            "too_small": ranked["too_small"][i],
            "marks": [each.loc[i] for each in marks],
        }
        for i in sorted(chosen, key=lambda i: (ranked["accuracy"][i], i))
    ]
    return {"rows": rows, "groups": len(ranked), "more_wrong": len(rest), "their_rows": rest.sum()}
