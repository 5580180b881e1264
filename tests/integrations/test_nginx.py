"""The manual's nginx example, in front of two real replicas."""

import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from servers import Server, asking, serving, until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_replicas_share_the_work_and_one_may_leave(tiny_checkpoint, tmp_path):
    with ExitStack() as running:
        replicas = []
        for name in "ab":
            (tmp_path / name).mkdir()
            replicas.append(running.enter_context(serving(tiny_checkpoint, tmp_path / name)))
        with socket.create_server(("127.0.0.1", 0)) as free:
            front = Server(None, None, free.getsockname()[1])
        example = (Path(__file__).parents[2] / "docs/nginx.conf").read_text()
        for port, server in enumerate([front, *replicas], 8000):
            example = example.replace(f":{port}", f":{server.port}")
        paths = "".join(
            f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        main = "daemon off; master_process off; pid pid; events {}"
        (tmp_path / "nginx.conf").write_text(f"{main} http {{ access_log off; {paths}\n{example} }}")
        nginx = running.enter_context(
            subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
        )
        running.callback(nginx.kill)

        def healthy():
            with suppress(ConnectionError):
                return front.get("/health")[0] == 200

        def streamed():
            request = {"model": "tiny", "messages": asking("What", 0), "max_tokens": 6, "stream": True}
            return "".join(
                c.choices[0].delta.content for c in front.client().chat.completions.create(**request)
            )

        until(healthy)
        answers = {streamed() for _ in range(4)}
        assert [replica.metrics()["requests_total:200"] for replica in replicas] == [2, 2]
        assert front.get("/health", Host="page.test")[0] == 403
        replicas[0].process.send_signal(signal.SIGTERM)
        replicas[0].process.wait(60)
        assert len(answers | {streamed() for _ in range(4)}) == 1
