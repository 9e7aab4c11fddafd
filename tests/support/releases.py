"""Running the code of an earlier release, taken from the repository's history."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.docs import ROOT


@pytest.fixture(scope="session")
def release_0_9(tmp_path_factory):
    """Runs a program on release 0.9.0, and gives the JSON that it prints."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", "d0a4da1", "yiemagent"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("this needs a clone with its whole history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    def run(program, *arguments):
        check = "import os, yiemagent; assert yiemagent.__file__.startswith(os.getcwd())\n"
        command = [sys.executable, "-c", check + program, *arguments]
        return json.loads(subprocess.check_output(command, cwd=folder, timeout=100) or "null")

    return run
