"""`gmbm predict`."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import torch

from gmbm_utils.core.errors import InputError
from gmbm_utils.core.files import refuse_existing, write_text
from gmbm_utils.core.images import read_chunks
from gmbm_utils.core.table import to_csv
from gmbm_utils.models import devices
from gmbm_utils.own_data.model_folder import load_model

_IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm",
}  # fmt: skip


def _image_paths(given: Iterable[str | Path]) -> list[Path]:
    paths = []
    for path in map(Path, given):
        if not path.is_dir():
            paths.append(path)
            continue
        inside = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in _IMAGE_SUFFIXES
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if not inside:
            raise InputError(f"{path} holds no image. Check the folder, or name the files.")
        paths += inside
    if not paths:
        raise InputError("Name at least one image or folder.")
    return paths


@torch.no_grad()
def predict(
    model: str | Path,
    images: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    *,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Classify image files, or every image under a folder. No bias label is needed."""
    if out is not None:
        refuse_existing(Path(out), overwrite)
    device = devices.pick_device()
    network = load_model(model).to(device)
    paths = _image_paths([images] if isinstance(images, str | Path) else images)
    batches = (
        batch
        for chunk in read_chunks(paths, network.config["size"])
        for batch in torch.from_numpy(chunk).split(32)
    )
    probabilities = torch.cat(
        [network(batch.to(device)).softmax(1).cpu() for batch in batches]
    ).numpy()
    labels = network.config["labels"]
    table = pd.DataFrame(probabilities, columns=[f"probability_{label}" for label in labels])
    table.insert(0, "prediction", [labels[code] for code in probabilities.argmax(1)])
    table.insert(0, "image", list(map(str, paths)))
    if out is not None:
        write_text(Path(out), to_csv(table))
    return table
