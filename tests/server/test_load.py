"""Clients that go away, read slowly, or are too many."""

import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from servers import asking, serving, until

LONG = {"messages": asking("Describe this image.", 0), "max_tokens": 1900, "method": "vcd"}
KEY = {"Authorization": "Bearer secret"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_away_frees_its_room(server, stream):
    before = server.metrics()
    with closing(server.send(LONG | {"stream": stream, "n": 2})):
        until(lambda: server.metrics()["kv_cache_tokens:in_use"])
    server.wait_for(requests_running=0, kv_cache_tokens__in_use=0)
    assert server.metrics()["requests_total:499"] == before.get("requests_total:499", 0) + 1


def test_2000_mixed_requests_give_no_5xx_and_flat_memory(server):
    methods = ["plain", "tpcd", "htdc", "vcd", "dola", "devils", "blur"]
    strays = [None, -1, 1e308, 10**30, "", "secret words", [], [[]], {}, {"a": None}, True, 1e-300]
    fields = ["messages", "n", "stop", "seed", "temperature", "top_p", "top_k", "logit_bias", "max_tokens"]
    fields += ["response_format", "method", "method_params", "chat_template_kwargs", "stream_options"]
    parameters = ["alpha", "beta", "layers", "plausible_k", "keyword_k", "noise_sigma", "safe", "radius"]

    def one(number):
        draws = random.Random(number)
        body = {
            "messages": asking("secret words", *[draws.randrange(40)] * draws.randrange(2)),
            "max_tokens": 2,
        }
        body |= {"method": draws.choice(methods), "stream": draws.random() < 0.5}
        kind = draws.choices(["good", "field", "parameter", "gone", "cut"], [2, 3, 2, 1, 1])[0]
        if kind == "field":
            body |= {"temperature": 1, draws.choice(fields): draws.choice(strays)}
        if kind == "parameter":
            body["method_params"] = {draws.choice(parameters): draws.choice(strays)}
        promised = {"Content-Length": "999999"} if kind == "cut" else {}
        with closing(server.send(body, **promised)) as connection:
            if kind not in ("gone", "cut"):
                response = connection.getresponse()
                assert response.status in (200, 400) and b"server_error" not in response.read(), body

    def memory_after(numbers):
        with ThreadPoolExecutor(16) as clients:
            list(clients.map(one, numbers))
        server.wait_for(requests_running=0, requests_waiting=0, kv_cache_tokens__in_use=0)
        return server.metrics()["process_resident_memory_bytes"]

    settled, final = memory_after(range(1000)), memory_after(range(1000, 2000))
    assert final < 1.03 * settled
    assert not [name for name in server.metrics() if name.startswith("requests_total:5")]
    assert "secret" not in server.log.read_text() and "Traceback" not in server.log.read_text()


def test_a_small_server_through_its_life(tiny_checkpoint, tmp_path):
    """It has a key and room for one request. The steps share a process, since one takes seconds to start."""
    options = ["--api-key", "secret", "--max-batch", 1, "--max-queue", 1]
    with serving(tiny_checkpoint, tmp_path, *options) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client(api_key="wrong").models.list()
        assert [server.get(path)[0] for path in ("/health", "/metrics")] == [200, 401]
        assert server.get("/metrics", Authorization="Bearer é")[0] == 401
        get = server.get
        server.get = lambda path: get(path, **KEY)

        with closing(server.send(LONG, **KEY)), closing(server.send(LONG, **KEY)):
            server.wait_for(requests_running=1, requests_waiting=1)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                server.client(api_key="secret").chat.completions.create(model="tiny", messages=asking("a"))
        server.wait_for(requests_running=0, requests_waiting=0)

        # This stream is megabytes long, and far more than the sockets hold.
        wordy = {
            "stream": True,
            "logprobs": True,
            "top_logprobs": 20,
            "n": 8,
            "max_tokens": 300,
            "method": "plain",
        }
        with closing(server.send(LONG | wordy, **KEY)) as slow:
            slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            server.wait_for(requests_running=1)
            assert server.post({"messages": asking("a"), "max_tokens": 2}, **KEY)[0] == 200
            assert slow.getresponse().read().endswith(b"data: [DONE]\n\n")

        with closing(server.send(LONG | {"max_tokens": 600}, **KEY)) as running:
            server.wait_for(requests_running=1)
            server.process.send_signal(signal.SIGTERM)
            assert json.load(running.getresponse())["usage"]["completion_tokens"] == 600
        assert server.process.wait(60) == 0
