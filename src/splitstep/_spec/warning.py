"""Warnings that point at the user's line, however deep in splitstep they arise."""

import contextlib
import os
import sys
import warnings

_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


def warn(message: str) -> None:
    """Issues a `UserWarning` from the nearest frame outside splitstep and PyTorch, which calls into it."""
    frame, level = sys._getframe(), 1
    skipped = (*_OURS, *(folder + os.sep for folder in getattr(sys.modules.get("torch"), "__path__", ())))
    while frame.f_back is not None and frame.f_code.co_filename.startswith(skipped):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
