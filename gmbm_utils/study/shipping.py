"""Make the digit models that come with the package: python -m gmbm_utils.study.shipping erm ..."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import save

from gmbm_utils.engine.core.files import write_bytes, write_json
from gmbm_utils.engine.training import pool
from gmbm_utils.engine.training.runs import Run, outcomes
from gmbm_utils.study.study import Study
from gmbm_utils.tools.model.folder import SHIPPED, load_model, write_model

ENCODERS, SCORES = "gmbm-encoders.safetensors", "scores.json"
_SCORED = ("accuracy", "unbiased", "conflicting")


def ship(study: Study, methods: Sequence[str], folder: Path = SHIPPED) -> None:
    """Train each method's first seed at q = 0.99, and write it as a model with its own scores."""
    specs = {method: study.spec(method) for method in methods}
    pool.train_all(specs, study.workspace)  # `study.run` would replace the committed results
    for method, spec in specs.items():
        run, home = pool.locate(spec, study.workspace), folder / f"fb-cmnist-{method}"
        write_model(load_model(run), method, home)
        summary = outcomes(run).summary()
        facts = {"profile": study.profile.name, "seed": run.spec.seed, "q": run.spec.data.q}
        sizes = {name: run.record[name] for name in ("n_train", "n_test")}
        write_json(home / SCORES, facts | sizes | {x: round(summary[x], 2) for x in _SCORED})
        if method == "gmbm":  # no prediction needs its encoders, but notebook 00's attention does
            _write_encoders(run.stages()[-2], home)


def _write_encoders(first_stage: Run, home: Path) -> None:
    encoders = {
        name.removeprefix("encoders."): value
        for name, value in first_stage.weights().items()
        if name.startswith("encoders.")
    }
    write_bytes(home / ENCODERS, save(encoders))


if __name__ == "__main__":
    parser = ArgumentParser(description="Replace the shipped models of these methods.")
    parser.add_argument("methods", nargs="+", metavar="method", help="such as erm, badd or gmbm")
    ship(Study("full"), parser.parse_args().methods)
