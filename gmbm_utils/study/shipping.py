"""Make the digit models that come with the package: python -m gmbm_utils.study.shipping."""

from pathlib import Path

from safetensors.torch import save

from gmbm_utils.engine.core.files import write_bytes, write_json
from gmbm_utils.engine.training import pool
from gmbm_utils.engine.training.runs import outcomes
from gmbm_utils.study.study import Study
from gmbm_utils.tools.model.folder import SHIPPED, load_model, write_model

METHODS = ("erm", "badd", "gmbm")
ENCODERS, SCORES = "gmbm-encoders.safetensors", "scores.json"
_SCORED = ("accuracy", "unbiased", "conflicting")


def ship(study: Study, folder: Path = SHIPPED) -> None:
    """Train each method's first seed at q = 0.99, and write it as a model with its own scores."""
    specs = {method: study.spec(method) for method in METHODS}
    pool.train_all(specs, study.workspace)  # `study.run` would replace the committed results
    runs = {method: pool.locate(spec, study.workspace) for method, spec in specs.items()}
    for method, run in runs.items():
        home = folder / f"fb-cmnist-{method}"
        write_model(load_model(run), method, home)
        summary = outcomes(run).summary()
        facts = {"profile": study.profile.name, "seed": run.spec.seed, "q": run.spec.data.q}
        sizes = {name: run.record[name] for name in ("n_train", "n_test")}
        write_json(home / SCORES, facts | sizes | {x: round(summary[x], 2) for x in _SCORED})
    # No prediction needs the encoders, but the attention does.
    first_stage = runs["gmbm"].stages()[-2].weights()
    encoders = {
        name.removeprefix("encoders."): value
        for name, value in first_stage.items()
        if name.startswith("encoders.")
    }
    write_bytes(folder / "fb-cmnist-gmbm" / ENCODERS, save(encoders))


if __name__ == "__main__":
    ship(Study("full"))
