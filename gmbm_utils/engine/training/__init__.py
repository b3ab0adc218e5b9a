"""From a specification to a finished run on disk."""

from gmbm_utils.engine import methods as methods
