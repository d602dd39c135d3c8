"""Real processes and a real Dask cluster, on 127.0.0.1, with some of them killed."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
from distributed import LocalCluster
from sweeping import contents, write_sweep

from stlgym import run_sweep
from stlgym.experiments.report.collecting import collect
from stlgym.experiments.sweep import executors

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
PATIENCE = 900  # seconds: only a hang reaches it, even if every kernel has to be compiled
PRIVATE = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
# A shell starts its background jobs with Ctrl-C ignored.
COMMAND = (
    "import signal as s; s.signal(s.SIGINT, s.default_int_handler); from stlgym.cli.main import main; exit(main())"
)
WORKER = "from distributed.cli.dask_worker import main; main()"
# Its run's process trains and then waits for ever, so the kill comes in mid-run however late it comes.
STUCK_WORKER = f"""from stlgym.experiments.sweep import processes
processes.START = '''import threading, stlgym.experiments.results as results
results.evaluate_run = lambda *_, **__: threading.Event().wait()
''' + processes.START
{WORKER}"""
TINY_PPO = """
[per_agent.ppo]
steps = 96
preset = "tiny.toml"
"""


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(executors, "CONNECT_SECONDS", PATIENCE)
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", str(PATIENCE))


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def start(stack, home, *arguments):
    """A Python process with its own working and temporary folder."""
    home.mkdir(exist_ok=True)
    variables = {**os.environ, "TMPDIR": str(home)}
    process = subprocess.Popen([sys.executable, *arguments], cwd=home, env=variables, start_new_session=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def process_in_mid_run(parent, home):
    wait_for(lambda: parent.poll() is not None or list(home.glob("stlgym-*/run/run.json")))
    (child,) = psutil.Process(parent.pid).children()
    return child


def test_a_dead_process_fails_its_run_alone_and_ctrl_c_leaves_none(tmp_path):
    file = write_sweep(tmp_path, agents=["still"], seeds=[0, 1, 2])
    file.write_text(file.read_text().replace("episodes = 6", "episodes = 1_000_000\noptions.steps = 1000"))  # endless
    home, out = tmp_path / "home", tmp_path / "out"
    with ExitStack() as stack:
        sweep = start(stack, home, "-c", COMMAND, "sweep", str(file), "--out", str(out), "--workers", "1")
        process_in_mid_run(sweep, home).kill()
        wait_for(lambda: "killed by signal 9" in (out / "yard/default/still/seed0.json").read_text())
        successor = process_in_mid_run(sweep, home)
        os.killpg(sweep.pid, signal.SIGINT)  # as a terminal does
        assert sweep.wait(PATIENCE) == 130
    assert is_gone(successor) and not list(home.glob("stlgym-*"))
    assert collect(out).problems["state"].tolist() == ["failed", "unfinished", "unfinished"]


def test_a_cluster_that_loses_a_worker_gives_the_results_of_a_local_sweep(tmp_path):
    file = write_sweep(tmp_path / "mine", TINY_PPO, agents=["ppo", "random"])
    (file.parent / "tiny.toml").write_text("envs.count = 4\nppo = {n_steps = 8, batch_size = 16}")
    local = run_sweep(file, tmp_path / "local", workers=1)
    lines = []

    def tell(line):  # first called once the file is checked: from then on nobody may need the user's files
        lines.append(line)
        for path in file.parent.iterdir():
            path.unlink()

    options = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0", "--no-nanny", "--nthreads=1"
    with ThreadPoolExecutor(1) as waiter, LocalCluster(n_workers=0, **PRIVATE) as cluster, ExitStack() as stack:
        arguments = cluster.scheduler_address, *options, "--memory-limit=0"  # with many cores, its share is tiny
        victim = start(stack, tmp_path / "victim", "-c", STUCK_WORKER, *arguments)
        survivor = start(stack, tmp_path / "survivor", "-c", WORKER, *arguments)
        cluster.wait_for_workers(2, PATIENCE)
        running = waiter.submit(run_sweep, file, tmp_path / "remote", scheduler=cluster.scheduler_address, tell=tell)
        orphan = process_in_mid_run(victim, tmp_path / "victim")
        os.kill(victim.pid, signal.SIGKILL)
        remote = running.result(PATIENCE)
        wait_for(lambda: is_gone(orphan) and not psutil.Process(survivor.pid).children())

    assert not remote.failed and len(remote.done) == len(set(remote.done)) == len(local.done) == 4
    assert sum(line.startswith("[") for line in lines) == 4
    assert contents(remote.folder).keys() == contents(local.folder).keys()
    for pattern in ("episodes.csv", "agent.safetensors", "run.json", "spec.stl"):
        assert contents(remote.folder, pattern) == contents(local.folder, pattern) != {}
    assert len(set(contents(local.folder, "agent.safetensors").values())) == 2  # the seeds do matter
