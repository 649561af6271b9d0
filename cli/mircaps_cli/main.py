"""The `mircaps` command. Each command imports its work when it runs, so that `--help` answers at once."""

import atexit
import gc
import os
import sys
import warnings
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mircaps_cli import (
    assess_commands,
    caption_commands,
    data_commands,
    export_commands,
    folder_commands,
    train_commands,
)
from mircaps_core.errors import MircapsError, explained, full_disk_behind

# What `--help` lists, in this order.
_JOBS = {
    "Bring data in": ("demo", "sources", "fetch", "add"),
    "Caption and ground it": ("caption", "ground", "sets", "recipe"),
    "Look at it": ("view", "assess", "review"),
    "Correct it": ("edit", "exclude", "remove", "log", "undo"),
    "Use it": ("export", "train", "eval", "publish"),
    "Keep the folder sound": ("verify", "clean"),
}


class _CommandsByJob(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        order = [name for names in _JOBS.values() for name in names]
        for job, names in _JOBS.items():
            for name in self.commands.keys() & names:
                self.commands[name].rich_help_panel = job  # type: ignore[attr-defined]
        return sorted(self.commands, key=order.index)


app = typer.Typer(
    cls=_CommandsByJob,
    help="Build, caption and load the MIRCaps dataset.",
    no_args_is_help=True,
    add_completion=False,
    # Tracebacks with local variables could show keys and tokens.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (assess_commands, caption_commands, data_commands, export_commands, folder_commands, train_commands):
    app.add_typer(commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mircaps {version('mircaps')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Images past our limit are refused. Pillow's warning at half of it would only alarm.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    if not sys.stderr.isatty():  # the bars of a download or an upload would fill a log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # By default the collector looks for cycles every 700 objects, and a command may make millions that have none.
    gc.set_threshold(50_000)
    # At exit it would go through all of torch's and transformers' objects, for a second, to free a dying process.
    atexit.register(gc.freeze)
    try:
        app()
    except Exception as error:
        if isinstance(error, MircapsError) or full_disk_behind(error):
            sys.exit(f"mircaps: {explained(error)}")
        if isinstance(error, OSError):
            advice = "The dataset is in its last complete state. Put that right and run the command again."
            sys.exit(f"mircaps: {error}\n{advice}")
        raise
