"""The logger, which tells at the level INFO what is compiled and planned."""

import logging

log = logging.getLogger("regraft")
