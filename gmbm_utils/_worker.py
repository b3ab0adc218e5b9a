"""A training process: it reads runs from standard input and reports on standard output."""

import json
import sys
from pathlib import Path

from gmbm_utils.config import RunSpec, Workspace
from gmbm_utils.datasets import load_dataset
from gmbm_utils.errors import InputError, TrainingError
from gmbm_utils.train import train


def _main() -> None:
    workspace = Workspace(*map(Path, sys.argv[1:]))
    channel, sys.stdout = sys.stdout, sys.stderr  # a library's print must not garble the messages

    def send(**message: object) -> None:
        # If the launcher has died, this fails and ends the worker just after a checkpoint.
        print(json.dumps(message), file=channel, flush=True)

    for line in sys.stdin:
        spec = RunSpec.from_dict(json.loads(line))
        try:
            dataset = load_dataset(spec.data, workspace)
            train(spec, dataset, workspace, lambda _, epoch: send(epoch=epoch))
        except (InputError, TrainingError) as error:
            send(error=str(error), bad_input=isinstance(error, InputError))
        else:
            send(done=True)


if __name__ == "__main__":
    _main()
