"""From a specification to a finished run on disk."""

from gmbm_utils import methods as methods  # a run names its method, which must be registered
