"""`gmbm export`."""

from pathlib import Path

import torch
from torch import nn

from gmbm_utils.engine.core.files import output_file
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.model.folder import load_model
from gmbm_utils.tools.model.onnx import Answering, write_onnx
from gmbm_utils.tools.repair.repaired import Repaired


@command
def export_onnx(
    model: str | Path | Repaired,
    onnx: str | Path,
    *,
    overwrite: bool = False,
    backbone: nn.Module | None = None,
) -> Path:
    """Write one file that gives `probabilities` and `prediction`, once ONNX Runtime agrees."""
    if isinstance(model, Repaired):
        path = output_file(onnx, overwrite)
        module, sample = model.portable()
        answers = Answering(module, lambda logits: logits.argmax(1))
        write_onnx(answers, sample, {"labels": model.classes}, path)
        return path
    inputs = (x for x in Path(model).expanduser().glob("*") if x.suffix != ".onnx")
    path = output_file(onnx, overwrite, inputs)
    loaded = load_model(model, backbone)
    config = loaded.config
    shape = (3, config["size"], config["size"]) if loaded.reads_images else (config["width"],)
    sample = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    facts = {name: config[name] for name in ("labels", "size", "resample", "window")}
    write_onnx(Answering(loaded, loaded.decide), sample, facts, path)
    return path
