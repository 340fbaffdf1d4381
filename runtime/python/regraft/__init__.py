"""Shards and rewrites PyTorch models with rules that are read at run time. See docs/training.md."""

from regraft._api import backend, capture, compile, report
from regraft._compiler import Report
from regraft._errors import Error

__all__ = ["Error", "Report", "backend", "capture", "compile", "report"]
