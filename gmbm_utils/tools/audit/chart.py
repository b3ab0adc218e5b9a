"""What an audit's charts show."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gmbm_utils.tools.audit.figures import group_name
from gmbm_utils.tools.audit.model_scores import ModelScores
from gmbm_utils.tools.audit.rates import MOST_CURVES, roc_curve

_LOWEST = 8
_MOVES = 3
_MOST_WITHOUT_A_RIGHT_ANSWER = 200  # the rest share one last row


def group_chart(
    main: ModelScores, models: Sequence[ModelScores], found: list[dict[str, Any]]
) -> dict[str, Any]:
    """The lowest groups and the best, the largest moves, and all that have no right answer.

    Those among the `found` stand out.
    """
    failing = [{name: group[name] for name in ("label", "values", "n")} for group in found]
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
        falls = marks[0]["accuracy"] - later["accuracy"]
        for moves in (falls[falls > 0], -falls[falls < 0]):
            # By points and by rows, so that neither tiny groups nor huge ones crowd the others out.
            for size in (
                moves[~ranked["too_small"][moves.index]],
                moves * ranked["n"][moves.index],
            ):
                chosen |= set(size.nlargest(_MOVES).index)
    is_all_wrong = pd.concat([each["correct"] == 0 for each in marks], axis=1).any(axis=1)
    all_wrong = ranked["n"][is_all_wrong].sort_values(ascending=False, kind="stable")
    chosen |= set(all_wrong.index[:_MOST_WITHOUT_A_RIGHT_ANSWER])
    rest = all_wrong.drop(list(chosen), errors="ignore")
    rows = [
        {
            "name": group_name(main.schema, main.named(ranked.loc[i])),
            "n": ranked["n"][i],
            "too_small": ranked["too_small"][i],
            "fails": main.named(ranked.loc[i]) in failing,
            "marks": [each.loc[i] for each in marks],
        }
        for i in sorted(chosen, key=lambda i: (ranked["accuracy"][i], i))
    ]
    return {"rows": rows, "groups": len(ranked), "more_wrong": len(rest), "their_rows": rest.sum()}


def curves(model: ModelScores) -> dict[str, dict[str, dict[str, Any]]]:
    """Collect the points of each curve in percent, by kind, attribute and value."""
    if model.scores is None:
        return {}
    truth, schema = model.outcomes.labels == model.positive, model.schema
    places = {"": {"all rows": np.ones(len(truth), bool)}} if not model.joint else {}
    for j, attribute in enumerate(schema.attributes):
        codes = model.outcomes.biases[:, j]
        largest = np.sort(pd.Series(codes[codes >= 0]).value_counts().index[:MOST_CURVES])
        places[attribute] = {schema.values[j][code]: codes == code for code in largest}
    found = {
        "roc": {
            attribute: {
                value: roc_curve(truth[rows], model.scores[rows])
                for value, rows in values.items()
                if 0 < truth[rows].sum() < rows.sum()
            }
            for attribute, values in places.items()
        }
    }
    if calibration := model.summary.get("calibration"):
        found["calibration"] = {
            attribute: {
                value: [(point["mean_score"], point["share"]) for point in each["curve"]]
                for value, each in values.items()
                if "curve" in each
            }
            for attribute, values in (
                calibration["attributes"] or {"": {"all rows": calibration}}
            ).items()
        }
    return found
