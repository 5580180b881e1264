import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import zoo
from servers import encoded, serving

import contrafuse as cf


class ImageHost(BaseHTTPRequestHandler):
    """`/to/URL` redirects, `/endless` never stops, and any other path is a picture."""

    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(302 if self.path.startswith("/to/") else 200)
        self.send_header("Location", unquote(self.path.removeprefix("/to/")))
        self.end_headers()
        try:
            while self.path == "/endless":
                self.wfile.write(bytes(2**20))
            self.wfile.write(encoded(zoo.picture(5)))
        except ConnectionError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def image_hosts():
    """One that the server lists, and one that it does not."""
    hosts = [ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) for _ in range(2)]
    for host in hosts:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.05,), daemon=True).start()
    yield hosts
    for host in hosts:
        host.shutdown()
        host.server_close()


@pytest.fixture(scope="session")
def server(tiny_checkpoint, tmp_path_factory, image_hosts):
    # Caches this small are soon full, so that whatever grows afterwards is a leak.
    options = ["--max-new-tokens", 12, "--cache-bytes", 4_000_000, "--set", "trigger_center=0.92"]
    options += ["--allow-image-host", image_hosts[0].name, "--allow-host", "vlm.test"]
    with serving(tiny_checkpoint, tmp_path_factory.mktemp("server"), *options) as running:
        yield running


@pytest.fixture(scope="session")
def engine(tiny_checkpoint):
    return cf.Engine.from_pretrained(tiny_checkpoint, device="cpu", dtype="float32", frozen=True)
