"""UTKFace as a benchmark."""

from gmbm_utils.engine.core.settings import DataSpec
from gmbm_utils.engine.datasets import load_dataset


def test_utkface_is_deduplicated_and_skewed_in_training_alone(tmp_path, workspace):
    from dataclasses import replace

    folder = tmp_path / "utkface/UTKFace"
    folder.mkdir(parents=True)
    for i in range(800):
        (folder / f"{25 + 20 * (i & 1)}_{i >> 1 & 1}_{i >> 2 & 1}_{i}.jpg.chip.jpg").write_text(
            str(i)
        )
    for name, content in {
        "9_0_0_1": "child",
        "30_0_2": "no race",
        "25_0_0_900": "0",
        "45_1_0_901": "1",
    }.items():
        (folder / f"{name}.jpg.chip.jpg").write_text(content)
    dataset = load_dataset(DataSpec("utkface"), replace(workspace, data=tmp_path))
    assert len(dataset.test) == round(799 / 5)  # one copy is kept, and a contradicted pair is not

    def aligned(split):
        return (split.biases == split.labels[:, None]).all(1).mean()

    assert aligned(dataset.train) > 0.85 and 0.15 < aligned(dataset.test) < 0.35
