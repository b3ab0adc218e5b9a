"""Find a run, and train it only if it is not finished."""

import contextlib

import torch

from gmbm_utils.engine.core.dataset import Dataset
from gmbm_utils.engine.core.files import lock
from gmbm_utils.engine.core.workspace import Workspace
from gmbm_utils.engine.framework.spec import RunSpec
from gmbm_utils.engine.networks import devices
from gmbm_utils.engine.training.keys import code_name, one_request, run_key
from gmbm_utils.engine.training.loop import OnEpoch, Trainer
from gmbm_utils.engine.training.runs import RECORD, Run
from gmbm_utils.errors import TrainingError


def find(spec: RunSpec, fingerprint: str, workspace: Workspace) -> Run:
    """The folder that `spec` has, or will have, wherever it is trained."""
    return Run(workspace.runs / run_key(spec, fingerprint))


@one_request()
def train(
    spec: RunSpec, dataset: Dataset, workspace: Workspace, on_epoch: OnEpoch | None = None
) -> Run:
    """Return the finished run of `spec`, training or resuming it and its parents as needed."""
    run = find(spec, dataset.fingerprint, workspace)
    if not devices.first_rank_says(run.is_finished()):
        parent = train(spec.parent, dataset, workspace, on_epoch) if spec.parent else None
        train_stage(spec, dataset, workspace, run, parent, code_name(spec.method), on_epoch)
    return run


def train_stage(
    spec: RunSpec,
    dataset: Dataset,
    workspace: Workspace,
    run: Run,
    parent: Run | None,
    code: str,
    on_epoch: OnEpoch | None,
) -> None:
    """Fill the folder of `run`, unless another process does so first."""
    device = devices.pick_device()
    # Checksums are slow, so none is taken under the lock: a new record tells of a finished run.
    stale = _record_stamp(run)
    if devices.first_rank_says(run.is_finished()):
        return
    # A process's first optimiser imports more of PyTorch, which ties the callers' frames into a
    # cycle. Were a trainer among them, its data would stay on the device after the stage.
    torch.optim.Adam([torch.zeros(1)])
    try:
        with lock(run.folder) if devices.rank() == 0 else contextlib.nullcontext():
            if devices.first_rank_says(_record_stamp(run) in (stale, None)):
                with devices.isolate(device, spec.recipe.threads):
                    Trainer(spec, dataset, workspace.cache, device, parent).fit(run, on_epoch, code)
    except OSError as error:
        raise TrainingError(
            f"{run.folder.name} stopped: {error}. Free some space or fix the permissions in "
            f"{workspace.store}, then run again. Finished runs and epochs are kept."
        ) from error


def _record_stamp(run: Run) -> tuple[int, int] | None:
    try:
        status = (run.folder / RECORD).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
