"""A stored run behind a proxy that cuts a silent stream."""

import requests

from tests.support.postgres import free_port
from tests.support.programs import serving
from tests.web.test_gunicorn import gunicorn
from tests.web.test_sse import read

CONFIGURATION = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path {folder}; proxy_temp_path {folder};
    fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {upstream}; proxy_read_timeout 3s; }}
    }}
}}
"""


def test_a_tool_that_is_silent_for_three_read_timeouts_streams_its_progress_and_its_answer(tmp_path):
    port, configuration = free_port(), tmp_path / "nginx.conf"
    with gunicorn(tmp_path, "--preload") as site:
        site.count_our_threads()  # this returns once all the workers are up
        configuration.write_text(CONFIGURATION.format(folder=tmp_path, port=port, upstream=site.url))
        with (
            serving(port, "nginx", "-e", "stderr", "-c", configuration),
            requests.post(f"http://127.0.0.1:{port}/a/stored", json={"text": "slow"}, stream=True, timeout=60) as reply,
        ):
            lines = reply.iter_lines(chunk_size=1)
            next(line for line in lines if b"under way" in line)
            assert site.effects == []  # the progress came while the tool ran
            assert read(line + b"\n" for line in lines)[-1]["response"]["text"] == "a noted slow in exchange 1"
        assert site.effects == ["slow"]
