"""examples/classify.py."""

import json
import os
import subprocess
import sys
import threading

from tests.support.docs import ROOT
from tests.support.llm_server import completion


def classify(server, *arguments, reviews=""):
    command = [sys.executable, str(ROOT / "examples" / "classify.py"), "m", *arguments]
    environment = os.environ | {"OPENAI_BASE_URL": server.url, "PYTHONIOENCODING": "cp1252"}  # as a pipe on Windows
    return subprocess.run(command, input=reviews, env=environment, capture_output=True, encoding="utf-8", timeout=60)


def test_the_example_classifies_16_at_a_time_in_order(serve, tmp_path):
    together = threading.Barrier(16)

    def model(request):
        together.wait(30)
        late = "late" in request.json["messages"][1]["content"]
        verdict = {"sentiment": "neutral", "topic": "delivery" if late else "taste", "needs_reply": late}
        return completion(calls=[("final_answer", verdict)])

    reviews = [f"{'late' if number % 3 else 'อร่อย'} {number}" for number in range(48)]
    (file := tmp_path / "reviews.txt").write_text("\r\n\r\n".join(reviews), encoding="utf-8-sig")
    done = classify(server := serve(model), str(file))
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert (done.returncode, done.stderr, len(server.connections)) == (0, "", 16)
    assert [(row["review"], row["needs_reply"]) for row in rows] == [(each, "late" in each) for each in reviews]


def test_a_review_that_fails_costs_only_its_own_line(serve):
    verdict = json.dumps({"sentiment": "positive", "topic": "taste", "needs_reply": False})
    server = serve(lambda request: "No idea." if request.json["messages"][1]["content"] == "???" else verdict)
    done = classify(server, reviews="???\nLovely.\n")
    first, second = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, "No idea." in first["error"], second["sentiment"]) == (1, True, "positive")
    assert "missing.txt" in classify(server, "missing.txt").stderr
