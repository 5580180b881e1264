"""A connection to Ray: to a cluster, or to a private instance that talks to no other machine."""

import logging
import os
import secrets
import site
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from ..errors import InputError


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """The `ray` module, connected. A connection that the caller has already made is used, and left open."""
    if address == "local":  # Ray's word for a new instance, which it would start without `_start`'s care
        address = None
    # Ray reads this on import. With it, every socket is on the loopback interface.
    local = {} if address else {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with patch.dict(os.environ, local), ExitStack() as stack:
        try:
            import ray.data
        except ImportError as error:
            raise InputError(
                f"cannot use Ray ({error}); run pip install '.[ray]' in contrafuse's source folder"
            ) from None
        if not ray.is_initialized():
            home = None if address else stack.enter_context(TemporaryDirectory())
            stack.callback(ray.shutdown)
            try:
                if home:
                    _start(ray, Path(home))
                else:
                    ray.init(address, logging_level=logging.ERROR)
            except Exception as error:  # a start that times out raises the base class
                raise InputError(f"cannot reach Ray at {address or 'this machine'}: {error}") from None
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield ray


def _start(ray: Any, home: Path) -> None:
    """Changes the environment, which `connected` puts back."""
    # Even with usage statistics off, Ray asks the cloud providers' metadata addresses where it is running,
    # unless it finds this file. So its daemons get a home that has one, and the actors get the user's.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    own = str(Path.home())
    # The instance's token would be kept in that home too, where the actors could not find it.
    os.environ.update(HOME=str(home), PYTHONUSERBASE=site.getuserbase(), RAY_AUTH_TOKEN=secrets.token_hex())
    ray.init(
        "local", include_dashboard=False, logging_level=logging.ERROR, runtime_env={"env_vars": {"HOME": own}}
    )
    os.environ["HOME"] = own
