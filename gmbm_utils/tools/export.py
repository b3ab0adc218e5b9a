"""`gmbm export`: a model as an ONNX file, which is checked before it is written."""

import json
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from gmbm_utils.engine.core.files import atomic, output_file
from gmbm_utils.engine.training.runs import Run
from gmbm_utils.errors import InputError, TrainingError
from gmbm_utils.tools.arguments import command
from gmbm_utils.tools.model.folder import load_model, model_folder
from gmbm_utils.tools.repair.repaired import Repaired

_AGREEMENT = 1e-4


class Answering(nn.Module):
    """From inputs to the probabilities and the number of the class."""

    def __init__(self, model: nn.Module, decide: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model
        self._decide = decide

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(images)
        return logits.softmax(1), self._decide(logits)


def write_onnx(answers: Answering, sample: Tensor, facts: Mapping[str, object], path: Path) -> None:
    """Export a module, and write it once ONNX Runtime gives the same answers.

    `sample` holds three inputs, on which ONNX Runtime must agree.
    """
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise InputError(
            'ONNX needs more packages. In your clone, run: pip install ".[onnx]"'
        ) from None
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            answers.eval(),
            (sample[:2],),
            input_names=["images"],
            output_names=["probabilities", "prediction"],
            dynamic_shapes=({0: torch.export.Dim("n")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    program.model.metadata_props.update({name: json.dumps(x) for name, x in facts.items()})
    with atomic(path) as partial, torch.no_grad():
        program.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        theirs = session.run(None, {"images": sample.numpy()})[0]
        error = np.abs(theirs - answers(sample)[0].numpy()).max()
        if not error <= _AGREEMENT:
            raise TrainingError(
                f"In ONNX Runtime the probabilities differ by {error:.2g}, so nothing was "
                "written. Keep to PyTorch, or upgrade torch and onnxruntime."
            )


@command
def export_onnx(
    model: str | Path | Run | Repaired,
    onnx: str | Path,
    *,
    overwrite: bool = False,
    backbone: nn.Module | None = None,
) -> Path:
    """Write a model as one ONNX file, once ONNX Runtime gives the same answers.

    Its outputs are `probabilities` and `prediction`. It needs the extra `onnx`.

    Parameters
    ----------
    model : path, str, Run or Repaired
        Whatever `load_model` opens, or what `repair` returned.
    onnx : path
        The file to write.
    overwrite : bool
        Replace our earlier output. A file that we did not write, or that you edited, is never
        replaced.
    backbone : torch.nn.Module, optional
        For a model that was fitted on your own module, that module again.

    Returns
    -------
    Path
        That file.

    Examples
    --------
    >>> export_onnx("fb-cmnist-gmbm", "model.onnx").name
    'model.onnx'
    """
    if isinstance(model, Repaired):
        path = output_file(onnx, overwrite)
        module, sample = model.portable()
        answers = Answering(module, lambda logits: logits.argmax(1))
        write_onnx(answers, sample, {"labels": model.classes}, path)
        return path
    inputs = (x for x in model_folder(model).glob("*") if x.suffix != ".onnx")
    path = output_file(onnx, overwrite, inputs)
    loaded = load_model(model, backbone)
    config = loaded.config
    shape = (3, config["size"], config["size"]) if loaded.reads_images else (config["width"],)
    sample = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    facts = {name: config[name] for name in ("labels", "size", "resample", "window")}
    write_onnx(Answering(loaded, loaded.decide), sample, facts, path)
    return path
