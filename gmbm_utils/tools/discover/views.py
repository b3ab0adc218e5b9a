"""The ways of looking at an image, and a found split as a rule that any image can be put to."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gmbm_utils.engine.core.dataset import Dataset, Files, Schema, Split
from gmbm_utils.engine.core.files import write_json
from gmbm_utils.engine.core.images import Window, cached_images
from gmbm_utils.engine.core.settings import DINOV2, Network
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.networks.feed import Feed
from gmbm_utils.engine.networks.image_text import ImageText
from gmbm_utils.engine.networks.patches import IMAGES, Kinds, tokens_of
from gmbm_utils.errors import InputError
from gmbm_utils.tools.data.survey import survey
from gmbm_utils.tools.discover import properties
from gmbm_utils.tools.output.ownership import current

FORMAT_VERSION = 2
RULES = "shortcuts.json"
SIDES = ("A", "B")


class View(StrEnum):
    BACKBONE = "backbone"
    THUMBNAIL = "thumbnail"  # a backbone can pass over a small mark or a tint, which this shows
    MEASURED = "measured"
    KINDS = "kinds"  # the amount of each kind of patch
    WORDS = "words"  # the image-text model's vectors
    GIVEN = "given"  # the user's embeddings, or their model's features


@dataclass(frozen=True)
class Viewer:
    network: Network
    size: int
    window: Window = None
    text_model: str | None = None
    kinds: Kinds | None = None

    def vectors(self, view: View, paths: Sequence[Path]) -> np.ndarray:
        cache = Workspace.locate().cache
        if view is View.THUMBNAIL:
            return survey(paths, cache)[0]["thumbnail"].astype(np.float32)
        if self.kinds and view is View.KINDS:
            return torch.cat(list(map(self.kinds.amounts, self.patches(paths)))).numpy()
        files = Files(paths, self.size, self.window)
        if view is View.MEASURED:
            return properties.measure(files, cache)
        if view is View.WORDS:
            return ImageText(cache, self.text_model, self.network.precision).images(files)
        n = len(paths)
        every = Split(np.arange(n), np.zeros(n, np.int64), np.zeros((n, 0), np.int64))
        images = cached_images(paths, self.size, cache, self.window)
        dataset = Dataset(Schema("", (), (), ()), images, every, every.take(every.rows[:0]))
        return Feed(dataset, self.network, cache, devices.pick_device()).vectors(every).numpy()

    def patches(self, paths: Sequence[Path]) -> Iterator[Tensor]:
        files = Files(paths, self.size, self.window)
        chunks = tokens_of(files, self.network, Workspace.locate().cache, devices.pick_device())
        return (tokens[:, 1:] for tokens in chunks)

    def with_kinds(self, paths: Sequence[Path], rows: np.ndarray, seed: int) -> "Viewer":
        """Copy the viewer with kinds of patch learnt from some `rows`, if it has patches."""
        if self.network.name != DINOV2 or not paths:
            return self
        next(self.patches(paths))  # all at once, in the pass that gives the backbone's vectors too
        sample = [paths[row] for row in np.random.default_rng(seed).permutation(rows)[:IMAGES]]
        return replace(self, kinds=Kinds.found_in(torch.cat(list(self.patches(sample))), seed))

    def every(self, paths: Sequence[Path], given: np.ndarray | None) -> dict[View, np.ndarray]:
        """Compute every view of some images.

        Those that are searched in every direction come first.
        """
        searched = [View.BACKBONE, *([View.THUMBNAIL] if self.network.pretrained else [])]
        named = [View.MEASURED, *([View.WORDS] if self.text_model else [])]
        named += [View.KINDS] if self.kinds else []
        views = {view: self.vectors(view, paths) for view in searched if paths}
        views |= {} if given is None else {View.GIVEN: given}
        return views | {view: self.vectors(view, paths) for view in named if paths}

    def portable(self) -> "Viewer":
        """Copy it with absolute paths, which hold in any folder."""

        def whole(name: str) -> str:
            path = Path(name).expanduser()
            return str(path.absolute()) if name and path.exists() else name

        network = replace(self.network, weights=whole(self.network.weights))
        return replace(self, network=network, text_model=self.text_model and whole(self.text_model))


@dataclass(frozen=True)
class Rule:
    """An image is on side B if `weight` · its vector in `view` + `offset` is above 0."""

    view: View
    weight: list[float]
    offset: float
    stand_in: "Rule | None" = None  # one that was trained to agree with it, in another view

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Rule":
        stand_in = cls.from_dict(saved["stand_in"]) if saved["stand_in"] else None
        return cls(
            View(saved["view"]), list(map(float, saved["weight"])), float(saved["offset"]), stand_in
        )

    def positions(self, views: Mapping[View, np.ndarray]) -> np.ndarray:
        vectors = views[self.view]
        if vectors.shape[1] != len(self.weight):
            raise InputError(
                f"These vectors have {vectors.shape[1]} values, but the shortcuts were found in "
                f"{len(self.weight)}. Make them with the same backbone."
            )
        return vectors @ np.array(self.weight, np.float32) + self.offset


def side_names(positions: np.ndarray) -> np.ndarray:
    return np.array(SIDES)[(positions > 0).astype(int)]


@dataclass(frozen=True)
class Rules:
    """What a folder of `discover` keeps, so that new images can be split in the same way."""

    viewer: Viewer
    shortcuts: dict[str, Rule]

    def save(self, folder: Path) -> None:
        saved = asdict(replace(self, viewer=self.viewer.portable()))
        del saved["viewer"]["network"]["precision"]  # whoever applies the rules chooses that
        if kinds := self.viewer.kinds:
            saved["viewer"]["kinds"] = {name: x.tolist() for name, x in kinds.state_dict().items()}
        write_json(folder / RULES, {"format_version": FORMAT_VERSION, **saved})

    @staticmethod
    def are_in(folder: Path) -> bool:
        return current(folder, RULES).exists()

    @classmethod
    def load(cls, folder: Path) -> "Rules":
        try:
            saved = json.loads(current(folder, RULES).read_text(encoding="utf-8-sig"))
            if saved["format_version"] > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a later release. Upgrade gmbm-utils.")
            rules = {name: Rule.from_dict(x) for name, x in saved["shortcuts"].items()}
            viewer = saved["viewer"]
            viewer |= {"network": Network(**viewer["network"])}
            if state := viewer.get("kinds"):
                viewer["kinds"] = Kinds()
                viewer["kinds"].load_state_dict({k: torch.tensor(x) for k, x in state.items()})
            return cls(
                Viewer(**viewer | {"window": viewer["window"] and tuple(viewer["window"])}), rules
            )
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"{folder / RULES} is damaged ({error}). Copy it again, or run `discover` again."
            ) from None
