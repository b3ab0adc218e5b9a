"""What `run_all.sh` runs: train, execute the notebooks with papermill, and build the report.

The options are checked with the standard library alone, before any environment exists.
"""

import argparse
import contextlib
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

from gmbm_utils.cli.parsing import Parser, run_guarded
from gmbm_utils.cli.study import add_study_options
from gmbm_utils.engine.core.console import duration
from gmbm_utils.engine.core.workspace import Workspace, cores
from gmbm_utils.errors import InputError, TrainingError
from gmbm_utils.study.report import notebook_outputs

_NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
_SECONDS_A_NOTEBOOK = 15
_MOST_KERNELS = 4  # each takes up to 2 GB
_CHAIN = ("01", "02", "03", "04")
_DRAWS = "12"  # this notebook draws what the others have added, so it goes last


def _chosen(only: list[str] | None) -> list[Path]:
    """Find the notebooks that `--only` names, with the earlier ones that they need."""
    notebooks = {path.name[:2]: path for path in sorted(_NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))}
    numbers = {number.zfill(2) for number in only or notebooks}
    if unknown := sorted(numbers - set(notebooks)):
        names = ", ".join(path.stem for path in notebooks.values())
        raise InputError(f"There is no notebook {unknown[0]}. Give the numbers of: {names}.")
    # Each of these goes on from the one before it, but notebook 02 can do without 01.
    last = max(numbers & set(_CHAIN), default="")
    numbers |= {number for number in _CHAIN[1:] if number < last}
    return [notebooks[number] for number in sorted(numbers)]


def _only_shown(notebooks: list[Path], profile: str) -> list[Path]:
    """Find our additions that a quick run need not execute, since their stored outputs hold."""
    ours = (x for x in notebooks if "_extra_" in x.name and profile == "quick")
    return list(filter(notebook_outputs.is_current, ours))


def _parts(notebook: Path) -> list[str]:
    """The parts of the study that a notebook trains."""
    return json.loads(notebook.read_text(encoding="utf-8"))["metadata"].get("gmbm_parts", [])


def _use_this_python(folder: Path) -> None:
    """Put this interpreter first among the kernels called python3."""
    kernel = folder / "kernels" / "python3"
    kernel.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": command, "display_name": "Python 3", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    os.environ["JUPYTER_PATH"] = str(folder)


def _execute(notebook: Path, report: Path, parameters: dict[str, object], scratch: Path) -> Path:
    """Execute one notebook, and move it into the report once it is whole."""
    import papermill
    import zmq
    from nbclient.exceptions import DeadKernelError
    from traitlets.config import Config

    executed = scratch / notebook.name  # until it is whole, so that no page shows a part of it
    # Kernels that start together could pick the same port, so each gets sockets in files.
    sockets = {"transport": "ipc", "ip": str(scratch / notebook.name[:2])} if zmq.has("ipc") else {}
    try:
        papermill.execute_notebook(
            *(notebook, executed, parameters),
            kernel_name="python3",
            progress_bar=False,
            config=Config(KernelManager=sockets),
            shutdown_kernel="immediate",  # a graceful one takes seconds
            extra_arguments=["--log-level=CRITICAL"],  # or it says that this process has ended
        )
    except (papermill.PapermillExecutionError, DeadKernelError) as error:
        died = isinstance(error, DeadKernelError)
        cause = "Its kernel died." if died else "{ename}: {evalue}".format(**vars(error))
        failed = shutil.move(executed, report / f"failed_{notebook.name}")
        raise (InputError if cause.startswith("InputError") else TrainingError)(
            f"{notebook.name} failed. {cause}\nThe traceback is in {failed}. Finished runs "
            "are kept."
        ) from None
    shutil.move(executed, report / notebook.name)
    return notebook


def _execute_all(
    notebooks: list[Path], report: Path, parameters: dict[str, object], kernels: int
) -> Iterator[Path]:
    """Execute them side by side, and yield each when it is done."""
    draws = [notebook for notebook in notebooks if notebook.name.startswith(_DRAWS)]
    logging.getLogger("traitlets").setLevel(logging.ERROR)
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # the kernels share cores, so none may spin
    # These threads are not waited for after a failure, and a kernel ends when this process does.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        contextlib.chdir(_NOTEBOOKS),
        ThreadPool(kernels) as pool,
    ):
        _use_this_python(Path(scratch))
        execute = partial(_execute, report=report, parameters=parameters, scratch=Path(scratch))
        chain = [x for x in notebooks if x.name.startswith(_CHAIN)]
        tasks = [chain, *([x] for x in notebooks if x not in (*chain, *draws))]
        for done in pool.imap_unordered(lambda task: list(map(execute, task)), tasks):
            yield from done
        yield from pool.imap(execute, draws)


def _run(options: argparse.Namespace) -> None:
    notebooks = _chosen(options.only)
    workspace = Workspace.locate(options.data)
    if options.store_outputs and (options.profile != "quick" or options.seeds):
        raise InputError("--store-outputs keeps the default run. Drop --profile and --seeds.")
    if options.check:
        return
    from gmbm_utils.study.report import site
    from gmbm_utils.study.report.render import closing_words
    from gmbm_utils.study.study import Study

    for own in list(filter(notebook_outputs.names_own_files, notebooks)):
        print(f"{own.name} names files of your own, so it is left out. Run it in Jupyter.")
        notebooks.remove(own)
    shown = [] if options.only or options.store_outputs else _only_shown(notebooks, options.profile)
    notebooks = [notebook for notebook in notebooks if notebook not in shown]
    # The kernels start in another folder, so they need absolute paths.
    os.environ["GMBM_HOME"] = str(workspace.figures.parent)
    if options.data or os.environ.get("GMBM_DATA"):
        os.environ["GMBM_DATA"] = str(workspace.data)
    if weights := options.weights or os.environ.get("GMBM_WEIGHTS"):
        os.environ["GMBM_WEIGHTS"] = (
            str(Path(weights).resolve()) if Path(weights).exists() else weights
        )
    if options.precision:
        os.environ["GMBM_PRECISION"] = options.precision
    study = Study(options.profile, options.seeds)
    parts = list(dict.fromkeys(part for notebook in notebooks for part in _parts(notebook)))
    if not options.yes:
        study.confirm(parts)

    report = study.folder / "report"
    report.mkdir(parents=True, exist_ok=True)
    for notebook in notebooks:  # an earlier run's pages must not pass for this one's
        for stale in (
            notebook.name,
            f"failed_{notebook.name}",
            f"{notebook.stem}.html",
            "index.html",
        ):
            (report / stale).unlink(missing_ok=True)
    for notebook in shown:
        shutil.copy(notebook, report)
    started, kernels = time.monotonic(), min(cores(), len(notebooks) or 1, _MOST_KERNELS)
    guess = study.estimate(parts) + _SECONDS_A_NOTEBOOK * len(notebooks) / kernels
    print(f"Training, and then the notebooks, take about {duration(guess)} in all.", flush=True)
    study.train(*parts)  # all at once, so that no core waits for a notebook's last run
    print(f"Running the notebooks, {kernels} at a time.", flush=True)
    parameters = {"profile": options.profile, "seeds": options.seeds}
    for done, notebook in enumerate(_execute_all(notebooks, report, parameters, kernels), 1):
        print(f"[{done}/{len(notebooks)}] {notebook.stem} is done.", flush=True)
        if options.store_outputs:
            places = {workspace.data: "data", workspace.figures.parent: "."}
            notebook_outputs.store(report / notebook.name, notebook, places)
    print(f"\n{closing_words(study)}\nThe report, with every notebook: {site.build(study)}")
    if shown:
        numbers = " ".join(notebook.name[:2] for notebook in shown)
        print(f"Our additions show their stored outputs there. To run them: --only {numbers}")
    print(f"Done in {duration(time.monotonic() - started)}.")


def _main() -> int:
    parser = Parser(prog="run_all.sh", epilog="`run_all.sh test` runs the checks instead.")
    add_study_options(parser)
    parser.add_argument("--only", nargs="+", metavar="NN", help="run only these notebooks")
    parser.add_argument("--store-outputs", action="store_true", help="keep them in notebooks/")
    parser.add_argument("--check", action="store_true", help="check the options, then stop")
    options = parser.parse_args()
    return run_guarded("run_all.sh", lambda: _run(options))


if __name__ == "__main__":
    sys.exit(_main())
