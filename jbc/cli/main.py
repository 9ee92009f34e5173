"""The `jbc` command group. Subcommands import dependencies lazily, so that --help is fast."""

import logging
import sys
from contextlib import redirect_stdout
from typing import Any, NoReturn, TextIO, cast

import click

from jbc.cli.ablate import ablate
from jbc.cli.audit import audit
from jbc.cli.calibrate import calibrate
from jbc.cli.compare import compare
from jbc.cli.embed import embed
from jbc.cli.escaped_output import EscapedStream
from jbc.cli.evaluate import evaluate
from jbc.cli.features import features
from jbc.cli.predict import predict
from jbc.cli.search import search
from jbc.cli.segment import segment
from jbc.cli.serve import serve
from jbc.cli.stopping import handle_termination_signals
from jbc.cli.train import train
from jbc.errors import InputError, escape_control_characters
from jbc.runtime.library_settings import apply_library_settings
from jbc.runtime.process import tune_process

# The context object when jbc is the process's entry point, as opposed to an embedded invocation.
_STANDALONE_PROCESS = object()


def _exit_with_error(message: str) -> NoReturn:
    """Print `message` without a traceback, and exit with status 2.

    Raising `ClickException` would discard the exception chain, because click handles that exception
    before exiting. Calling `sys.exit` preserves the original error as `__context__`, so an
    in-process caller can read the error code.
    """
    click.ClickException(message).show()
    sys.exit(2)


class _CommandGroup(click.Group):
    """A command group that escapes terminal output, and maps input errors to exit status 2."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the process's entry point, which permits process-wide settings and handlers."""
        return super().__call__(*args, obj=_STANDALONE_PROCESS, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        """Invoke the subcommand, and convert `InputError` and `OSError` to error messages."""
        try:
            with redirect_stdout(cast(TextIO, EscapedStream(sys.stdout))):
                return super().invoke(ctx)
        except click.UsageError as error:
            message = escape_control_characters(error.format_message())
            raise click.UsageError(message, error.ctx) from None
        except InputError as error:
            _exit_with_error(str(error))
        except BrokenPipeError:
            raise
        except OSError as error:
            location = f": {error.filename}" if error.filename else ""
            lines = [f"{error.strerror or error}{location}.", *getattr(error, "__notes__", ())]
            _exit_with_error(escape_control_characters("\n".join(lines)))


class _ConsoleLogHandler(logging.Handler):
    """A log handler that prints each record through the console, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from jbc.runtime.progress import console

        console.print(escape_control_characters(self.format(record)))


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="jbc")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Train, tune and apply breast-image classifiers. For research, not diagnosis."""
    if ctx.obj is _STANDALONE_PROCESS:
        tune_process()
    # The server installs its own signal handlers, which drain pending requests before it exits.
    if ctx.obj is _STANDALONE_PROCESS and ctx.invoked_subcommand != "serve":
        ctx.with_resource(handle_termination_signals())
    log = logging.getLogger("jbc")
    log.handlers = [_ConsoleLogHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)


for command in (
    train,
    search,
    predict,
    evaluate,
    calibrate,
    compare,
    ablate,
    audit,
    features,
    embed,
    segment,
    serve,
):
    if command.callback is not None:
        command.callback = apply_library_settings()(command.callback)
    main.add_command(command)
