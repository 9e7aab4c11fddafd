"""The library's one logger. It is silent until the application sets up logging."""

import logging

log = logging.getLogger("yiemagent")
log.addHandler(logging.NullHandler())
