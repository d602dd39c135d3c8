"""`stlgym report`: one HTML page, CSV tables and learning curves from finished runs."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro


@dataclass
class Command:
    """Write one self-contained HTML page, its tables as CSV, and the learning curves as PDF, SVG and PNG."""

    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A sweep's folder, a folder of runs, or one run."""
    out: Path | None = None
    """The folder to write to. Default: DIR/report."""
    force: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace an earlier report."""

    def run(self) -> int:
        from stlgym.experiments.report.writing import write_report

        page = write_report(self.folder, self.out, self.force, lambda line: print(f"note: {line}", file=sys.stderr))
        print(f"wrote {page}, with its tables and figures beside it")
        return 0
