"""The rows that `discover` learns from."""

import html
import shlex

import pandas as pd

from gmbm_utils import discover
from gmbm_utils.cli import main


def test_discover_learns_from_training_rows_and_its_command_keeps_the_split(
    pictures, tmp_path, monkeypatch
):
    frame = pd.read_csv(table := pictures(400, agreement=0.8))
    frame = frame.assign(
        split=["train"] * 300 + ["test"] * 100,
        who=frame.index // 2,
        shortcut_1="mine",
        earlier_shortcut_1="too",
    )
    frame.loc[0, "y"] = 7  # a stray

    def found():
        frame.rename(columns={"y": "-the label"}).to_csv(table, index=False)
        return discover(
            table,
            "file",
            "-the label",
            tmp_path / "found",
            backbone="small",
            subject="who",
            overwrite=True,
        )

    first = found()
    assert first.shortcuts[0].schema.classes == ("0", "1")
    written = first.attributes
    assert (
        max(((written["shortcut_1"] == side) == frame["mark"])[300:].mean() for side in "AB") > 0.95
    )
    assert set(written["earlier_shortcut_1"] + written["earlier_shortcut_1_2"]) == {"toomine"}
    frame.loc[300:, "y"] = 0
    second = found()
    assert second.attributes["shortcut_1"].equals(written["shortcut_1"])

    words = shlex.split(html.unescape(second.html.split("<pre>")[1].split("<span")[0]))
    words += ["--bias", "shortcut_1", "--method", "erm"]
    assert ("--subject", "who") in zip(words, words[1:], strict=False)
    monkeypatch.chdir("/")
    assert [main([*words[1:], "--epochs", "1"]) for _ in range(2)] == [0, 0]
    assert len(pd.read_csv(tmp_path / "found/model/predictions.csv")) == 100
