"""What `fit` trains, and on which rows."""

from gmbm_utils import _moved

__getattr__ = _moved.forwarder(__name__)
