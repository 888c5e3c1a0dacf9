"""The table of commands, and the one place where an error becomes a line and an exit status."""

import copy
import gc
import signal
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from forerun.cli import flags, pasted, prompts, terminal
from forerun.cli.bench import bench
from forerun.cli.cache import cache
from forerun.cli.chat import chat
from forerun.cli.check_backend import check_backend
from forerun.cli.generate import generate
from forerun.cli.prime import prime
from forerun.cli.serve import serve
from forerun.cli.train_head import train_head
from forerun.config.defaults import Defaults
from forerun.errors import ForerunError, OptionError

FAILED = 1
MISUSED = 2
PIPE_CLOSED = 128 + signal.SIGPIPE

# Plain help, because importing rich would double the time that --help takes.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_ENGINE_COMMANDS: dict[str, Callable[..., None]] = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "bench": bench,
}
for _name, _command in _ENGINE_COMMANDS.items():
    app.command(_name)(flags.expand(_command))
app.command()(cache)
app.command()(prime)
app.command()(train_head)
app.command()(check_backend)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"forerun {version('forerun')}")
        raise typer.Exit


def _print_help(context: typer.Context, asked: bool) -> None:
    if asked:
        typer.echo(context.get_help())
        raise typer.Exit


# Typer's own --help imports pydantic when it is absent, as it is here in `forerun chat --help`.
@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Show the version and exit."),
    ] = False,
    help: Annotated[
        bool,
        typer.Option("-h", "--help", callback=_print_help, help="Show this message and exit."),
    ] = False,
) -> None:
    """Run large language models with exact speculative decoding."""


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status. KeyboardInterrupt passes through."""
    if not arguments or arguments[0] not in _ENGINE_COMMANDS:
        gc.enable()
    command = typer.main.get_command(_with_only(arguments[0]) if arguments else app)
    try:
        line, defaults = _rewritten(command, arguments)
        with command.make_context("forerun", line or ["--help"], obj=defaults) as context:
            command.invoke(context)
    except pasted.Refused as refused:
        for refusal in refused.args:
            terminal.error(flags.reword(refusal))
        return MISUSED
    except typer.Exit as stop:
        return stop.exit_code
    except typer.TyperException as error:
        return _fail(error.format_message(), MISUSED)
    except OptionError as error:
        return _fail(flags.reword(error), MISUSED)
    except ForerunError as error:
        return _fail(prompts.explain(error), FAILED)
    except BrokenPipeError:
        return PIPE_CLOSED
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _fail(f"{where}{error.strerror or error}", FAILED)
    except MemoryError:
        return _fail("out of memory; try --quantization or a smaller --kv-cache-tokens", FAILED)
    return 0


def _with_only(name: str) -> typer.Typer:
    """Making the other commands' flags would delay this one."""
    if name not in _ENGINE_COMMANDS:
        return app
    own = copy.copy(app)
    own.registered_commands = [it for it in app.registered_commands if it.name == name]
    return own


def _rewritten(root: Any, arguments: Sequence[str]) -> tuple[list[str], Defaults]:
    """The commands that run an engine take other engines' flags too."""
    if not arguments or (name := arguments[0]) not in _ENGINE_COMMANDS:
        return list(arguments), Defaults()
    own = {"-h": False, "--help": False}
    for parameter in root.commands[name].params:
        if parameter.param_type_name == "option":
            own |= dict.fromkeys(parameter.opts + parameter.secondary_opts, not parameter.is_flag)
    line, defaults, notices = pasted.rewrite(name, own, arguments[1:])
    for notice in notices:
        terminal.note(notice)
    return [name, *line], defaults


def _fail(message: str, status: int) -> int:
    terminal.error(message)
    return status
