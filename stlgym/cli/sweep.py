"""`stlgym sweep`: trains and evaluates every run that a file asks for."""

import shlex
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import tyro


@dataclass
class Command:
    """Train and evaluate agents x environments x seeds x variants. Running it again does only what is missing."""

    file: tyro.conf.Positional[Path]
    """The sweep, as TOML."""
    out: Path | None = None
    """The folder for the runs, which several sweeps may share. Default: runs/NAME, for NAME.toml."""
    workers: int | None = None
    """Runs at a time on this machine. Default: its cores, divided by the file's threads."""
    scheduler: Annotated[str | None, tyro.conf.arg(metavar="ADDRESS")] = None
    """Run on a Dask cluster that you trust, as in tcp://HOST:8786."""
    redo: tyro.conf.FlagCreatePairsOff[bool] = False
    """Move aside the finished runs that the file now describes otherwise, and run them again."""
    dry_run: tyro.conf.FlagCreatePairsOff[bool] = False
    """Check the file and list the missing runs, but start none."""

    def run(self) -> int:
        from stlgym.experiments.sweep.running import run_sweep

        how = {key: getattr(self, key) for key in ("workers", "scheduler", "redo", "dry_run")}
        result = run_sweep(self.file, self.out, tell=partial(print, flush=True), **how)
        for folder in result.missing:
            print(folder)
        if result.failed:
            lines = (f"  {folder}: {why}" for folder, why in result.failed.items())
            heading = (
                f"{len(result.failed)} failed. Each has its traceback in seedN.json, and is tried again next time:"
            )
            print(heading, *lines, sep="\n", file=sys.stderr)
        if not self.dry_run:
            print(f"See the results with: stlgym report {shlex.quote(str(result.folder))}")
        return 1 if result.failed else 0
