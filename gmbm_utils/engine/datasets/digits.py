"""Biased digits: the paper's FB-CMNIST, and our TMP-MNIST (texture, mark, position)."""

from collections.abc import Callable, Mapping

import numpy as np

from gmbm_utils.digits import UNBIASED_Q, draw_attribute, paint_colours
from gmbm_utils.engine.core.dataset import Dataset, Images, Schema, Split, development_rows
from gmbm_utils.engine.core.files import digest
from gmbm_utils.engine.core.settings import DataSpec
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.datasets.mnist import Digits, load_mnist, load_stand_in_digits
from gmbm_utils.engine.datasets.registry import register_dataset

# Ten glyphs of 3 x 3 cells, row by row.
_MARKS = (
    "111101111 010111010 101010101 111010010 100100111 111000111 101101101 110110000 001010100 "
    "111111111"
).split()


def paint_patterns(digits: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """TMP-MNIST: a grey digit on one of ten textures, marks and positions."""
    y, x = np.mgrid[:28, :28]
    waves = [
        np.sin(2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / period)
        for period in (3.5, 9)
        for angle in np.arange(4) * np.pi / 4
    ]
    textures = 40 + 30 * np.stack([*waves, np.sin(1.1 * x) * np.sin(1.1 * y), np.zeros((28, 28))])
    canvas = textures.astype(np.uint8)[biases[:, 0]]

    # MNIST fits each digit in a 20-pixel box; shrinking the frame leaves room to move it.
    keep = np.linspace(2, 25, 20).round().astype(int)
    small = digits[:, keep][:, :, keep]
    for value in range(10):
        top, left = (round(4 + 4 * axis(value * np.pi / 5)) for axis in (np.sin, np.cos))
        window = np.s_[biases[:, 2] == value, top : top + 20, left : left + 20]
        canvas[window] = np.maximum(canvas[window], small[biases[:, 2] == value])

    marks = np.array([list(map(int, mark)) for mark in _MARKS], np.uint8).reshape(10, 3, 3)
    canvas[:, 1:7, 1:7] = 255 * marks.repeat(2, axis=1).repeat(2, axis=2)[biases[:, 1]]
    return canvas[..., None].repeat(3, axis=3)


_Painter = Callable[[np.ndarray, np.ndarray], np.ndarray]
BENCHMARKS: dict[str, tuple[_Painter, tuple[str, ...]]] = {
    "fb-cmnist": (paint_colours, ("background", "foreground")),
    "tmp-mnist": (paint_patterns, ("texture", "mark", "position")),
}


def source_digits(spec: DataSpec, workspace: Workspace) -> Digits:
    return load_stand_in_digits() if spec.stand_in else load_mnist(workspace.data, workspace.cache)


@register_dataset(
    "fb-cmnist",
    "FB-CMNIST",
    has_q=True,
    seeded=True,
    develops=True,
    fixed_test=True,
    metric="unbiased",
    columns={"background": "Background", "foreground": "Foreground"},
)
@register_dataset(
    "tmp-mnist",
    "TMP-MNIST",
    has_q=True,
    seeded=True,
    develops=True,
    fixed_test=True,
    metric="unbiased",
)
def load(spec: DataSpec, workspace: Workspace) -> Dataset:
    assert spec.q is not None
    paint, attributes = BENCHMARKS[spec.name]
    return painted_digits(spec, workspace, paint, dict.fromkeys(attributes, spec.q))


def painted_digits(
    spec: DataSpec, workspace: Workspace, paint: _Painter, strengths: Mapping[str, float]
) -> Dataset:
    """Training digits with each attribute at its q, and test digits where they say nothing."""
    attributes = tuple(strengths)
    source = source_digits(spec, workspace)
    train = source.train_images[: spec.limit], source.train_labels[: spec.limit]
    test = source.test_images[: spec.limit], source.test_labels[: spec.limit]
    if spec.development:
        kept, held_out = development_rows(len(train[1]))
        train, test = (train[0][kept], train[1][kept]), (train[0][held_out], train[1][held_out])

    rng = np.random.default_rng(spec.seed)
    unbiased = dict.fromkeys(attributes, UNBIASED_Q)
    parts = [(*train, strengths), (*test, unbiased)]
    if spec.repainted_validation:
        _, tenth = development_rows(len(train[1]))
        parts.append((train[0][tenth], train[1][tenth], unbiased))
    splits: list[Split] = []
    for _, labels, qs in parts:
        biases = np.stack([draw_attribute(labels, q, rng) for q in qs.values()], axis=1)
        splits.append(Split(sum(map(len, splits)) + np.arange(len(labels)), labels, biases))

    def paint_all() -> np.ndarray:
        biases = np.concatenate([split.biases for split in splits])
        return paint(np.concatenate([digits for digits, _, _ in parts]), biases)

    # A painted sample puts the painting code itself into the fingerprint.
    sample = paint(test[0][:300], splits[1].biases[:300])
    images = Images(digest(sample, *(split.biases for split in splits)), paint_all)
    names = tuple("0123456789")
    schema = Schema("digit", names, attributes, (names,) * len(attributes))
    note = source.source if spec.stand_in else ""
    validation = splits[2] if spec.repainted_validation else None
    return Dataset(schema, images, splits[0], splits[1], note, validation)
