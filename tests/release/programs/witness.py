"""Installed as `sitecustomize`, this has every Python process note which files it runs, in the file $WITNESS_LOG."""

import json
import os
import sys

LOG = os.environ["WITNESS_LOG"]


def note(event, arguments):
    if event != "exec" or not hasattr(code := arguments[0], "co_filename"):
        return
    path = code.co_filename
    if path.endswith((".md", "yiemagent/__init__.py")) or "examples/" in path:
        first_line = min((line for _, _, line in code.co_lines() if line), default=0)
        with open(LOG, "a") as log:
            log.write(json.dumps([os.getpid(), os.path.realpath(path), first_line]) + "\n")


sys.addaudithook(note)
