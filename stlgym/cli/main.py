"""The `stlgym` command: picks a subcommand, and turns bad input into one message."""

import sys
from importlib import import_module

from stlgym.errors import InputError, suggest

# Each is a module here with a dataclass `Command`, whose fields are the options and whose `run` gives the exit code.
COMMANDS = {
    "demo": "train an agent, change its vehicle and change it back",
    "list": "list the environments",
    "check": "check a spec, or score a recorded log against it",
    "train": "train an agent into a run folder",
    "eval": "score a run on unseen layouts, and explain its failures",
    "sweep": "train and score agents x environments x seeds",
    "report": "write a sweep's tables and curves as one HTML page",
    "record": "write trajectories to NPZ or CSV",
    "render": "draw an episode as a GIF or MP4",
    "play": "drive an environment with the keyboard",
}
BAD_INPUT = 2


def usage() -> str:
    rows = "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
    return f"usage: stlgym COMMAND [OPTIONS]\n\n{rows}\n\n`stlgym COMMAND --help` lists a command's options."


def main(arguments: list[str] | None = None) -> int:
    name, *options = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in ("-h", "--help"):
            print(usage())
            return 0
        if name not in COMMANDS:
            raise InputError(f"unknown command {name!r}{suggest(name, COMMANDS)}\n\n{usage()}")
        import tyro

        command = tyro.cli(import_module(f"stlgym.cli.{name}").Command, args=options, prog=f"stlgym {name}")
        return command.run()
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
