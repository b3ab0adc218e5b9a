"""Ways of proposing a shortcut, and of describing one."""

from gmbm_utils import _moved

__getattr__ = _moved.forwarder(__name__)
