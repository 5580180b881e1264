"""`contrafuse serve` as a real process, and what its clients send."""

import base64
import http.client
import io
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import openai
import zoo
from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, process, log, port):
        self.process, self.log, self.port = process, log, port

    def client(self, **options):
        return openai.OpenAI(**{"base_url": self.url, "api_key": "none", "max_retries": 0, **options})

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, body, **headers):
        """Returns the connection, from which nothing has been read."""
        connection = self.connect()
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", "/v1/chat/completions", content, headers)
        return connection

    def post(self, body, **headers):
        with closing(self.send(body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def get(self, path, **headers):
        with closing(self.connect()) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {":".join([s.name.removeprefix("contrafuse_"), *s.labels.values()]): s.value for s in samples}

    def wait_for(self, **wanted):
        wanted = {name.replace("__", ":"): value for name, value in wanted.items()}
        until(lambda: wanted.items() <= self.metrics().items())


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


@contextmanager
def serving(model, folder, *options, python=sys.executable):
    log = folder / "server.log"
    command = [python, "-P", "-m", "contrafuse.cli", "serve", "--model", model, "--name", "tiny", "--port", 0]
    command += ["--device", "cpu", "--dtype", "float32", *options]
    with log.open("w") as file:
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(map(str, command), stdout=file, stderr=file, cwd=folder, env=environment)
    try:
        ready = until(lambda: re.search(r"ready at \S+:(\d+)", log.read_text()) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield Server(process, log, int(ready[1]))
    finally:
        process.kill()
        process.wait()


def encoded(image, kind="PNG"):
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def image_part(source):
    """`source` is a URL, a file's bytes, or the seed of a picture."""
    source = encoded(zoo.picture(source)) if isinstance(source, int) else source
    url = source if isinstance(source, str) else f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def asking(text, *images):
    return [{"role": "user", "content": [*map(image_part, images), {"type": "text", "text": text}]}]
