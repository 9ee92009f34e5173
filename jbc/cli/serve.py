"""The command `jbc serve`."""

import signal
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from jbc.cli.options import mpp_option, prevalence_option
from jbc.errors import InputError, format_truncated_list

_REQUIRED_MODULES = ("fastapi", "python_multipart", "uvicorn")


@click.command()
@click.argument("run")
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="The address to listen on. A non-loopback address requires a token. Default: 127.0.0.1.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    help="The port to listen on. 0 selects a free port. Default: 8000.",
)
@click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file with the bearer token that clients must send. "
    "Default: the environment variable JBC_TOKEN.",
)
@click.option(
    "--log",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Append the audit log to this file. Default: standard error.",
)
@mpp_option
@prevalence_option
def serve(run: str, log: Path | None, **options: Any) -> None:
    """Serve a run's model over HTTP.

    POST an image or a DICOM file to /predict, or open the URL in a browser and drop a file on the
    page. Uploads are not stored. Ctrl-C stops the server.
    """
    missing_modules = [name for name in _REQUIRED_MODULES if find_spec(name) is None]
    if missing_modules:
        raise InputError(
            "jbc serve requires the extra 'serve', but cannot import "
            f"{format_truncated_list(missing_modules)}. "
            'In jbc\'s source directory, run: pip install ".[serve]"',
            code="missing_extra",
        )
    # No cleanup is required until uvicorn installs its handler. A KeyboardInterrupt would be
    # delayed by a compilation, or ignored if raised in JAX's garbage collector callback.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        from jbc.serve.server import run_server

        run_server(
            run, log_path=log, on_ready=lambda url: click.echo(f"Serving on {url}"), **options
        )
    finally:
        signal.signal(signal.SIGINT, previous_handler)
