"""examples/classify.py."""

import json
import os
import runpy
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

from tests.support.agents import WAIT, until
from tests.support.docs import ROOT
from tests.support.llm_server import completion, error

VERDICT = {"sentiment": "positive", "topic": "taste", "needs_reply": False}
ANSWER = completion(calls=[("final_answer", VERDICT)], usage=(1000, 100))


def launch(server, *arguments):
    return {
        "args": [sys.executable, str(ROOT / "examples" / "classify.py"), "m", *map(str, arguments)],
        "env": os.environ | {"OPENAI_BASE_URL": server.url, "PYTHONIOENCODING": "cp1252"},  # as a pipe on Windows
        "encoding": "utf-8",
        "errors": "replace",
    }


def classify(server, *arguments, reviews=""):
    return subprocess.run(**launch(server, *arguments), input=reviews, capture_output=True, timeout=60)


def asked(request):
    return request.json["messages"][1]["content"]


def saved(path):
    return sorted(json.loads(line)["review"] for line in path.read_bytes().splitlines())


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
    assert (done.returncode, "48/48" in done.stderr, len(server.connections)) == (0, True, 16)
    assert [(row["review"], row["needs_reply"]) for row in rows] == [(each, "late" in each) for each in reviews]


def test_a_review_that_fails_costs_only_its_own_line(serve):
    verdict = json.dumps({"sentiment": "positive", "topic": "taste", "needs_reply": False})
    server = serve(lambda request: "No idea." if request.json["messages"][1]["content"] == "???" else verdict)
    done = classify(server, reviews="???\nLovely.\n")
    first, second = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, "No idea." in first["error"], second["sentiment"]) == (1, True, "positive")
    assert "missing.txt" in classify(server, "missing.txt").stderr


def test_a_rerun_does_only_what_is_missing_and_says_what_it_cost(serve, tmp_path):
    output, reviews = tmp_path / "verdicts.jsonl", "a\nb\na\nc\n"
    first = classify(serve(lambda it: "?" if asked(it) == "b" else ANSWER), "--output", output, reviews=reviews)
    assert (first.returncode, first.stdout, saved(output)) == (1, "", ["a", "a", "c"])
    assert '{"review": "b", "error": ' in first.stderr
    with output.open("ab") as file:
        file.write(b'{"review": "b", "sent')  # as a crash leaves it
    options = ["--prices", 2, 10, "--max-tokens", 64, "--per-minute", 60_000]
    second = classify(server := serve(lambda it: ANSWER), "--output", output, *options, reviews=reviews + "a\n")
    assert (second.returncode, sorted(map(asked, server.requests)), saved(output)) == (0, ["a", "b"], [*"aaabc"])
    assert "2 classified, 0 failed, 3 done before; 2000 tokens in and 200 out; cost 0.0060" in second.stderr
    assert server.requests[0].json["max_tokens"] == 64


def test_a_file_that_is_not_ours_is_left_as_it_is(serve, tmp_path):
    (file := tmp_path / "reviews.txt").write_text("Lovely.")
    done = classify(serve(ANSWER), file, "--output", file)
    assert (done.returncode, "line 1 of" in done.stderr, file.read_text()) == (2, True, "Lovely.")


def test_ctrl_c_does_not_wait_for_the_server_and_keeps_what_is_done(serve, tmp_path):
    release = threading.Event()
    server = serve(lambda request: ANSWER if asked(request) == "quick" or release.wait(3 * WAIT) else "late")
    (file := tmp_path / "reviews.txt").write_text("slow\nquick\n" + "slow\n" * 100)
    with subprocess.Popen(**launch(server, file), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            until(lambda: len(server.requests) == 17)
            process.send_signal(signal.SIGINT)
            out, errors = process.communicate(timeout=WAIT)
        finally:
            release.set()
    assert (process.returncode, json.loads(out)["review"], len(server.requests)) == (130, "quick", 17)
    assert errors.endswith("Stopped with 101 left: interrupted.\n")


def test_a_wrong_key_is_not_tried_for_every_review(serve):
    server = serve(error(401, "Wrong key."))
    done = classify(server, reviews="Lovely.\n" * 2000)
    assert (done.returncode, "50 reviews in a row" in done.stderr, len(server.requests) < 2000) == (1, True, True)


def test_requests_are_spaced_by_the_rate():
    paced, waits = runpy.run_path(str(ROOT / "examples" / "classify.py"))["paced"], []
    call = paced(lambda request, run: None, 1 / 60)
    for _ in range(3):
        call({}, SimpleNamespace(signal=SimpleNamespace(wait=waits.append)))
    assert [round(seconds / 3600) for seconds in waits] == [0, 1, 2]
