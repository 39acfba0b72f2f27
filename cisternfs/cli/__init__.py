"""The `cisternfs` command. Each subcommand is a function or a `typer.Typer` in its own module."""

import importlib
import os
import sys

import typer

from cisternfs.cli._terminal import report
from filesystem_api import PluginError

# In the order that `--help` shows them: name, then module and attribute.
_COMMANDS = {
    "demo": "_demo:demo",
    "load": "_load:load",
    "ls": "_inspect:ls",
    "stat": "_inspect:stat",
    "cat": "_inspect:cat",
    "cp": "_copy:cp",
    "rm": "_remove:rm",
    "clear-parts": "_remove:clear_parts",
    "warm": "_warm:warm",
    "index": "_index:index",
    "cache": "_cache:cache",
    "tune": "_tune:tune",
    "stats": "_stats:stats",
    "config": "_config:config",
    "doctor": "_doctor:doctor",
    "plugins": "_plugins:plugins",
    "emulator": "_emulator:emulator",
}


def main() -> None:
    """Run the command line. Exit 0 on success, 1 on failure, 2 on misuse, 130 on Ctrl-C."""
    try:
        _app()(prog_name="cisternfs")
    except BrokenPipeError:
        # Whoever read our output has seen enough. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (OSError, ValueError, ImportError, PluginError) as error:
        report(error)
        sys.exit(1)


def _app() -> typer.Typer:
    app = typer.Typer(
        help="Read and write cloud storage through the cisternfs cache.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # Its tracebacks can show local variables, tokens too.
    )
    for name, location in _COMMANDS.items():
        module, _, attribute = location.partition(":")
        command = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, cls=getattr(command, "command_class", None))(command)
    return app
