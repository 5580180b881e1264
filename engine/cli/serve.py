"""`contrafuse serve`: the engine behind OpenAI's protocol."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from ..decoding import Decoding
from ..errors import InputError
from ..server.settings import Access, Defaults
from . import flags
from .console import busy, note
from .groups import ModelOptions, with_groups

Hosts = list[str] | None


@with_groups
def serve(
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="CONTRAFUSE_API_KEY", help="What clients must send.")
    ] = None,
    keyless: Annotated[bool, Option("--no-api-key", help="Answer other machines without a key.")] = False,
    names: Annotated[Hosts, Option("--allow-host", help="A name by which clients call this server.")] = None,
    image_hosts: Annotated[
        Hosts, Option("--allow-image-host", metavar="HOST[:PORT]", help="Fetch images from this host.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The model's name for clients. Default: that of --model.")
    ] = None,
    method: flags.MethodFlag = "htdc",
    settings: flags.Set = None,
    system: flags.System = None,
    max_new_tokens: Annotated[int, Option(min=1, help="For a request that sets no limit.")] = 1024,
    temperature: flags.Temperature = 0.0,
    top_k: flags.TopK = 0,
    top_p: flags.TopP = 1.0,
    repetition_penalty: flags.RepetitionPenalty = 1.0,
    max_batch: flags.MaxBatch = 32,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait. More get the status 429.")] = 64,
    cache_bytes: flags.CacheBytes = None,
    *,
    source: ModelOptions,
) -> None:
    """Serve OpenAI's chat completions. The method and sampling options are each request's defaults."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise InputError("the server needs its extra; in contrafuse's folder, run pip install '.[serve]'")
    access = Access(host, api_key, keyless, names or (), image_hosts or ())
    options = Decoding(repetition_penalty=repetition_penalty).options(max_new_tokens)
    with busy("Starting"):
        from ..server import listener

        socket = listener.bound(host, port)
        from ..server.app import application
        from ..server.service import Service

        name = name or (Path(source.model).resolve().name if Path(source.model).is_dir() else source.model)
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        options |= source.prompting
        defaults = Defaults(name, flags.parse_method(method, settings), options, sampling, system)
    engine = source.load(max_batch=max_batch, cache_bytes=cache_bytes)
    with busy("Warming up"):
        service = Service(engine, defaults, access.image_hosts, max_batch, max_queue)
        service.warm_up()
    about = f"{name} with {service.defaults.method.name} on {engine.backend}"
    listener.serve(application(service, access), socket, lambda url: note(f"ready at {url}/v1: {about}"))
