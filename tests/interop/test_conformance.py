"""The official conformance suite's scenarios for a client."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from .support import HERE, installed, node_program

LEGACY, MODERN = "2025-11-25", "2026-07-28"
OPTIONAL = [
    ("json-schema-2020-12-preservation", MODERN),
    ("auth/2025-03-26-oauth-metadata-backcompat", "2025-03-26"),
    ("auth/client-credentials-basic", None),  # an extension, which belongs to no version
]


def required(version):
    """The client scenarios that the suite itself requires for this version."""
    path = Path(installed(f"servers/node_modules/@modelcontextprotocol/conformance/requirements/{version}.yaml"))
    section = re.search(r"^client:\n((?:[ #].*\n|\n)+)", path.read_text(), re.MULTILINE)[1]
    return re.findall(r"^  - (\S+)", section, re.MULTILINE)


def pytest_generate_tests(metafunc):
    if "scenario" in metafunc.fixturenames:
        versions = (LEGACY, MODERN) if "YIEMAGENT_INTEROP" in os.environ else ()
        cases = [(scenario, version) for version in versions for scenario in required(version)]
        metafunc.parametrize(("scenario", "version"), cases + OPTIONAL)


def test_the_suite_requires_as_many_as_the_manual_says():
    assert (len(required(LEGACY)), len(required(MODERN))) == (18, 32)


def test_scenario(scenario, version, tmp_path):
    driver = shlex.join([sys.executable, str(HERE / "driver.py")])
    options = ["--command", driver, "--scenario", scenario, "--output-dir", tmp_path]
    options += ["--spec-version", version] if version else []
    done = subprocess.run(
        [*node_program("conformance"), "client", *options], capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stdout + done.stderr
    # A scenario that is skipped also exits with 0.
    [report] = tmp_path.rglob("checks.json")
    checks = json.loads(report.read_text())
    assert [each for each in checks if each["status"] in ("FAILURE", "WARNING")] == []
    passed = sum(each["status"] == "SUCCESS" for each in checks)
    assert passed
    print(f"{scenario} at {version}: {passed} checks passed")
