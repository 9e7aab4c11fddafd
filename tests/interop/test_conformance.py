"""The official conformance suite's ten scenarios for a client of tools."""

import json
import shlex
import subprocess
import sys

import pytest

from .support import HERE, node_program

LEGACY, MODERN = "2025-11-25", "2026-07-28"


@pytest.mark.parametrize(
    ("scenario", "version"),
    [
        ("initialize", LEGACY),
        ("tools_call", LEGACY),
        ("sse-retry", LEGACY),
        ("tools_call", MODERN),
        ("request-metadata", MODERN),
        ("json-schema-ref-no-deref", MODERN),
        ("json-schema-2020-12-preservation", MODERN),
        ("sep-2322-client-request-state", MODERN),
        ("http-standard-headers", MODERN),
        ("http-invalid-tool-headers", MODERN),
        ("http-custom-headers", MODERN),
    ],
)
def test_scenario(scenario, version, tmp_path):
    driver = shlex.join([sys.executable, str(HERE / "driver.py")])
    options = ["--command", driver, "--scenario", scenario, "--spec-version", version, "--output-dir", tmp_path]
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
