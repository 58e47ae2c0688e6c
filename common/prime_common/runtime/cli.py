"""What every command shares: --version, --json, clean errors and stopping on a signal."""

import inspect
import json
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from prime_common.errors import PrimeError
from prime_common.runtime.interpreter import configure_interpreter
from prime_common.runtime.logs import configure_logs
from prime_common.runtime.threads import end_process_if_a_thread_dies

EXIT_INTERRUPTED = 128 + signal.SIGINT  # as a shell reports Ctrl-C

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
MetricsPort = Annotated[
    int | None, typer.Option(envvar="PRIME_METRICS_PORT", min=1, max=65535, help="Serve Prometheus metrics here.")
]
PasswordFile = Annotated[
    Path | None, typer.Option(envvar="PRIME_PASSWORD_FILE", help="A file with the keystore's password.")
]
Command = Callable[..., None]


def make_app(summary: str) -> typer.Typer:
    # Typer's own tracebacks print local variables, and those include keys.
    app = typer.Typer(help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def _options(_: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
        """Only lists --version in the help: `run_app` answers it, after any subcommand too."""

    return app


def with_options(kind: type, *left_out: str) -> Callable[[Command], Command]:
    """Adds the fields of the dataclass `kind` to a command's options. It gets their values as its first argument."""
    fields = inspect.signature(kind).parameters
    shared = [field.replace(kind=field.KEYWORD_ONLY) for name, field in fields.items() if name not in left_out]

    def add(function: Command) -> Command:
        @wraps(function)
        def run(**values: Any) -> None:
            options = kind(**{field.name: values.pop(field.name) for field in shared})
            function(options, **values)

        parameters = [*list(inspect.signature(function).parameters.values())[1:], *shared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return add


def run_app(app: typer.Typer) -> None:
    if "--version" in sys.argv[1:]:
        print(f"prime-swarm {version('prime-swarm')}")
        return
    try:
        configure_interpreter()
        configure_logs()
        with end_process_if_a_thread_dies():
            app()
    except PrimeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except ModuleNotFoundError as error:  # a server's install leaves out the model code
        sys.exit(f"error: This command needs {error.name}. Install the project with its dependencies: pip install .")
    except OSError as error:
        sys.exit(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_result(as_json: bool, value: Any, lines: Iterable[str]) -> None:
    print(json.dumps(value) if as_json else "\n".join(lines))


def stop_on_signal() -> threading.Event:
    """The first SIGINT or SIGTERM sets the event, so that the process can drain. A second one ends it at once."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        stop.set()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return stop
