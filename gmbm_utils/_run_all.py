"""What `run_all.sh` runs: execute the notebooks with papermill and build the report.

The options are checked with the standard library alone, before any environment exists.
"""

import argparse
import io
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

from gmbm_utils.cli.paper import add_study_options
from gmbm_utils.cli.parsing import Parser, guarded
from gmbm_utils.core.console import PREFIX, duration
from gmbm_utils.core.errors import InputError, TrainingError
from gmbm_utils.core.workspace import Workspace

_NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
_SECONDS_BESIDE_TRAINING = 15
_DRAWS = "14"  # this notebook draws what the others trained, so it goes last


class _ProgressOnly(io.TextIOBase):
    """Pass on a notebook's progress lines, and none of its other output."""

    def write(self, text: str) -> int:
        for line in text.splitlines():
            if line.startswith(PREFIX):
                print(f"    {line.removeprefix(PREFIX)}", flush=True)
        return len(text)


def _chosen(only: list[str] | None) -> list[Path]:
    notebooks = {path.name[:2]: path for path in sorted(_NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))}
    numbers = {number.zfill(2) for number in only or notebooks}
    if unknown := sorted(numbers - set(notebooks)):
        names = ", ".join(path.stem for path in notebooks.values())
        raise InputError(f"There is no notebook {unknown[0]}. Give the numbers of: {names}.")
    return [notebooks[number] for number in sorted(numbers, key=lambda n: (n == _DRAWS, n))]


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


def _execute(notebook: Path, report: Path, parameters: dict[str, object]) -> None:
    import papermill
    from nbclient.exceptions import DeadKernelError

    executed = report / notebook.name
    try:
        papermill.execute_notebook(
            *(notebook, executed, parameters),
            kernel_name="python3",
            cwd=notebook.parent,
            progress_bar=False,
            stdout_file=_ProgressOnly(),
            extra_arguments=["--log-level=CRITICAL"],  # a normal shutdown can log an error
        )
    except (papermill.PapermillExecutionError, DeadKernelError) as error:
        died = isinstance(error, DeadKernelError)
        cause = "Its kernel died." if died else "{ename}: {evalue}".format(**vars(error))
        failed = executed.replace(report / f"failed_{notebook.name}")  # so that no page shows it
        raise (InputError if cause.startswith("InputError") else TrainingError)(
            f"{notebook.name} failed. {cause}\nThe traceback is in {failed}. Finished runs "
            "are kept."
        ) from None


def _run(options: argparse.Namespace) -> None:
    notebooks = _chosen(options.only)
    workspace = Workspace.locate(options.data)
    if options.store_outputs and (options.profile != "quick" or options.seeds):
        raise InputError("--store-outputs keeps the default run. Drop --profile and --seeds.")
    if options.check:
        return
    from gmbm_utils.paper.report import notebook_outputs, site
    from gmbm_utils.paper.report.render import closing_words
    from gmbm_utils.paper.study import Study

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
    logging.getLogger("traitlets").setLevel(logging.ERROR)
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
    training, started = study.estimate(parts), time.monotonic()
    guesses = [
        _SECONDS_BESIDE_TRAINING + sum(training.pop(p, 0) for p in _parts(n)) for n in notebooks
    ]
    with tempfile.TemporaryDirectory() as kernels:
        _use_this_python(Path(kernels))
        for done, notebook in enumerate(notebooks):
            # The guesses are scaled by how this machine has compared with them so far.
            pace = (time.monotonic() - started + 60) / (sum(guesses[:done]) + 60)
            left = duration(pace * sum(guesses[done:]))
            print(
                f"[{done + 1}/{len(notebooks)}] {notebook.stem} (about {left} left in all)",
                flush=True,
            )
            _execute(notebook, report, {"profile": options.profile, "seeds": options.seeds})
            if options.store_outputs:
                places = {workspace.data: "data", workspace.figures.parent: "."}
                notebook_outputs.store(report / notebook.name, notebook, places)
    print(f"\n{closing_words(study)}\nThe report, with every notebook: {site.build(study)}")
    print(f"Done in {duration(time.monotonic() - started)}.")


def _main() -> int:
    parser = Parser(prog="run_all.sh", epilog="`run_all.sh test` runs the checks instead.")
    add_study_options(parser)
    parser.add_argument("--only", nargs="+", metavar="NN", help="run only these notebooks")
    parser.add_argument("--store-outputs", action="store_true", help="keep them in notebooks/")
    parser.add_argument("--check", action="store_true", help="check the options, then stop")
    options = parser.parse_args()
    return guarded("run_all.sh", lambda: _run(options))


if __name__ == "__main__":
    sys.exit(_main())
