"""The two failures that users see as a message, without a traceback."""


class InputError(ValueError):
    """A file or option is wrong. The message names the cause and the remedy."""


class MissingDataError(InputError):
    """An optional dataset has not been downloaded."""


class TrainingError(RuntimeError):
    """A run could not finish. Everything finished before it is kept."""
