"""`stlgym list`: the environments that ship with the package."""

from dataclasses import dataclass
from pathlib import Path

from stlgym.envs.registration import CUSTOM_ID, catalogue


@dataclass
class Command:
    """List the environments."""

    def run(self) -> int:
        from rich import box
        from rich.console import Console
        from rich.table import Column, Table

        from stlgym.sim.loading import load_scenario

        scenarios = {env_id: load_scenario(name) for env_id, name in catalogue().items()}
        columns = Column("id", no_wrap=True), "vehicle", Column("movers", justify="right"), "time", "task"
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for env_id, scenario in scenarios.items():
            movers, seconds = len(scenario.mover_names), scenario.steps * scenario.dt
            table.add_row(env_id, scenario.vehicle.kind, str(movers), f"{seconds:g} s", scenario.description)
        table.add_row(CUSTOM_ID, "", "", "", "Your own scenario file.")
        console = Console(markup=False, highlight=False, emoji=False)
        console.print(table)
        first = next(iter(scenarios.values()))
        folders = f"Scenarios to copy: {Path(first.source).parent}\nTheir specs:       {Path(str(first.stl)).parent}"
        console.print(f"\n{folders}", soft_wrap=True)
        return 0
