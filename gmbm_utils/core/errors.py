"""The two failures that users see as a message, without a traceback."""

_LONGEST = 3000  # characters


class InputError(ValueError):
    """A file or option is wrong. The message names the cause and the remedy."""

    def __str__(self) -> str:
        # Whatever was quoted, the cause at the start and the remedy at the end stay in view.
        text = super().__str__()
        return text if len(text) <= _LONGEST else f"{text[:500]} … {text[-500:]}"


class MissingDataError(InputError):
    """An optional dataset has not been downloaded."""


class TrainingError(RuntimeError):
    """A run could not finish. Everything finished before it is kept."""


class DivergedError(TrainingError):
    """The loss was not finite. In a search, that only rules out the trial."""
