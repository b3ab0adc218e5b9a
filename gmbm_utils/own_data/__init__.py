"""Users' own tables and images: `fit`, `predict`, `discover` and `audit`."""

from gmbm_utils import _moved

__getattr__ = _moved.forwarder(__name__)
