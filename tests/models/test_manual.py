"""docs/models.md."""

import base64

from tests.models.kit import PIXEL
from tests.support.docs import run_page
from tests.support.llm_server import completion


def offers(request, name):
    return any(tool["function"]["name"] == name for tool in request.json.get("tools", ()))


def test_the_page_runs(serve, tmp_path, monkeypatch, capsys):
    def model(request):
        last = request.json["messages"][-1]
        if offers(request, "final_answer"):
            return completion(calls=[("final_answer", {"city": "Porto", "celsius": 19})])
        if "weather" in str(last["content"]):
            return completion(calls=[("get_weather", {"city": "Porto"})])
        return f"Porto: {last['content']}." if last["role"] == "tool" else "Hello."

    server = serve(model)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.root)
    (tmp_path / "label.png").write_bytes(base64.b64decode(PIXEL))
    names = run_page("models.md", replace={"http://127.0.0.1:8080/v1": server.url})
    names["sdk"].close()
    assert capsys.readouterr().out.count("Porto: Dry, 19C.") == 2
    assert (names["forecast"], names["response"].text) == (names["Forecast"]("Porto", 19), "Hello.")
