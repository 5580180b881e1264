"""Bad input gets a 4xx that names it, and a client gets nothing of the server's own."""

import json
import socket
import struct
import zlib
from contextlib import closing

import pytest
import zoo
from servers import asking, encoded
from typer.testing import CliRunner

from contrafuse import InputError
from contrafuse.cli import app
from contrafuse.server.settings import Access

WHAT = {"messages": asking("What")}


def header_only(width, height):
    """A PNG that claims this size, and has no pixels to decode."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": content}}}


FAULTS = [
    ({"tools": [{"type": "function"}]}, "tools: contrafuse does not support"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"best_of": 2}, "best_of"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
    ({"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]}, "image_url"),
    ({"messages": asking("a " * 3000)}, "context"),
    ({"n": 9}, "n: "),
    ({"temperature": -1}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logit_bias": {"99999": 1}}, "logit_bias"),
    ({"method": "htdc", "method_params": {"keyword_temperature": 1e-40}}, "keyword_temperature"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"stop": ["a"] * 17}, "stop"),
    ({"method": "nothing"}, "unknown method"),
    ({"method": "tuned"}, "no method was tuned"),
    ({"method": "negative"}, "needs a prompt"),
    ({"method_params": {"alfa": 1}}, "no parameter 'alfa'"),
    ({"method_params": {"lambda_v": "much"}}, "lambda_v"),
    ({"method_params": {"layers": [1, 99, 100]}}, "layers"),
    ({"method": "tpcd", "method_params": {"safe": "{query}" * 9}}, "limit"),
    ({"method": "tpcd-gated", "method_params": {"commitment": "os:system"}}, "commitment"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot supply a chat_template"),
    ({"chat_template_kwargs": {"unread": 1}}, "does not read"),
    ({"chat_template_kwargs": {"tools": [1]}}, "chat_template_kwargs"),
    ({"processor_kwargs": {}}, "processor_kwargs"),
    ({"response_format": {"type": "xml"}}, "response_format"),
    (schema({"type": "nothing"}), "cannot use this schema"),
    (schema({"enum": ["a" * 100_001]}), "the limit is 100,000"),
    ({"messages": asking("a", b"no image")}, "is none of JPEG"),
    ({"messages": asking("a", encoded(zoo.picture(), "TIFF"))}, "is none of JPEG"),
    ({"messages": asking("a", encoded(zoo.picture())[:150])}, "truncated"),
    ({"messages": asking("a", "data:image/png;base64,a")}, "cannot read image 1"),
    ({"messages": asking("a", *[header_only(8000, 8000)] * 2)}, "image 2 has 8000 × 8000"),
    ({"messages": asking("a", header_only(1, 30_000))}, "times the other"),
    ({"messages": asking("a", *[0] * 17)}, "over 16 images"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fields", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_fault_is_named(server, fields, cause, stream):
    status, body = server.post(WHAT | fields | {"stream": stream})
    assert (status, body["error"].keys()) == (400, {"message", "type", "param", "code"})
    assert cause in body["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 5000, b'{"messages": "\\ud800"}'])
def test_a_body_that_is_no_request_is_refused(server, body):
    assert server.post(body)[0] == 400


def test_a_large_body_is_refused_before_it_is_sent_or_parsed(server):
    with closing(server.send(b"", **{"Content-Length": str(2**30)})) as connection:
        assert connection.getresponse().status == 413
    with closing(server.connect()) as connection:
        connection.request("POST", "/v1/chat/completions", iter([bytes(2**20)] * 33))
        assert connection.getresponse().status == 413
    assert server.post(b"[" + b"[]," * 200_000 + b"[]]")[0] == 413


def test_no_file_is_opened_and_no_module_imported(server):
    folder = server.log.parent
    zoo.picture().save(folder / "a.png")
    (folder / "a.json").write_text('{"format": 1, "method": {"name": "plain"}}')
    (folder / "mine.py").write_text("open('imported', 'w')\nfrom contrafuse import Plain")
    for url in ("a.png", str(folder / "a.png"), (folder / "a.png").as_uri()):
        assert "must start with data:" in server.post({"messages": asking("a", url)})[1]["error"]["message"]
    for name in ("a.json", "mine:Plain", "mine:a.json"):
        nested = [name, {"name": name}, {"name": "tuned", "settings": [f"contrast={name}"]}]
        for fields in [
            {"method": name},
            *({"method": "combined", "method_params": {"edit": n}} for n in nested),
        ]:
            assert server.post(WHAT | fields)[0] == 400
    assert not (folder / "imported").exists()


def test_images_come_only_from_listed_hosts_also_after_a_redirect(server, image_hosts):
    listed, other = image_hosts

    def answer(source):
        status, body = server.post({"messages": asking("Describe this image.", source)})
        return body["choices"] if status == 200 else body["error"]["message"]

    assert answer(f"http://{listed.name}/a") == answer(f"http://{listed.name}/to//a") == answer(5)
    for url in (other.name, f"{listed.name}@{other.name}", f"{listed.name}/to/http://{other.name}"):
        assert "does not fetch from that host" in answer(f"http://{url}/a")
    assert "does not fetch from that host" in answer(f"http://{listed.name}/to/ftp://{listed.name}/a")
    assert "may fetch 33,554,432 bytes" in answer(f"http://{listed.name}/endless")
    assert other.asked == []


def test_web_pages_and_foreign_hosts_are_turned_away(server):
    for headers in ({"Origin": "http://page.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}):
        assert server.post(WHAT, **headers)[0] == server.get("/v1/models", **headers)[0] == 403
    for host, status in {
        "page.test": 403,
        "localhost.page.test": 403,
        "VLM.test:80": 200,
        "[::1]:1": 200,
    }.items():
        assert server.get("/metrics", Host=host)[0] == status
    assert [server.get(path)[0] for path in ("/docs", "/openapi.json", "/v1/chat/completions")] == [
        404,
        404,
        405,
    ]
    assert "this server has POST" in json.loads(server.get("/v1/embeddings")[1])["error"]["message"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "vlm.test"])
def test_another_address_needs_a_key_or_a_waiver(host):
    for key in (None, ""):
        with pytest.raises(InputError, match="needs a key"):
            Access(host, key)
    assert Access(host, "key").api_key and Access(host, keyless=True).keyless


def test_a_taken_port_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="cannot listen"):
        options = ["--port", str(taken.getsockname()[1]), "--model", "absent"]
        CliRunner().invoke(app, ["serve", *options], catch_exceptions=False)
