"""Small sweeps for tests."""

from pathlib import Path
from tempfile import TemporaryDirectory

from stlgym.experiments.sweep.processes import Outcome, Pool, read_folder
from stlgym.experiments.sweep.serving import carry_out

FAILS = "always sqrt(0.001 - speed) >= 0"  # passes every check, and is NaN once the ego moves


def write_sweep(folder, rest="", agents=("random", "still"), seeds=(0, 1), name="sweep.toml"):
    folder.mkdir(exist_ok=True)
    if not (folder / "yard.toml").exists():
        (folder / "yard.toml").write_text('stl = "slow.stl"\nsteps = 12')
        (folder / "slow.stl").write_text("require slow: always speed < 0.7\nrequire home: always inside(ego, arena)")
    head = f'agents = {list(agents)}\nenvs = ["yard.toml"]\nseeds = {list(seeds)}\nepisodes = 6\n'
    (folder / name).write_text(head + rest, encoding="utf-8")
    return folder / name


def run_in_this_process(monkeypatch):
    """Spares the seconds that a process takes to start. Use one worker."""

    def run(pool, order):
        with TemporaryDirectory() as scratch:
            failure = carry_out(order, Path(scratch, "run"))
            return Outcome({}, *failure) if failure else Outcome(read_folder(Path(scratch, "run")))

    monkeypatch.setattr(Pool, "run", run)


def contents(folder, pattern="*"):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}
