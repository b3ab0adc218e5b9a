"""Where findings become sentences, tables and pages."""

from gmbm_utils import _moved

__getattr__ = _moved.forwarder(__name__)
