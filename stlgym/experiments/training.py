"""Training into a run folder, so that it survives a kill at any moment.

The checkpoint is the commit. The logs reach the disk before it, and a resumed run first cuts them back to its step.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

from filelock import FileLock, Timeout

from stlgym.agents.catalogue import LEARNERS
from stlgym.agents.learner import Lesson, TrainingConfig
from stlgym.errors import InputError
from stlgym.experiments.journal import Journal, Progress, check_tensorboard
from stlgym.experiments.recipe import Recipe
from stlgym.experiments.runs import AGENT, CONFIG, SPEC, Description, Run, RunConfig, as_json, new_agent, write_json
from stlgym.files import DRAFTS, check_writable, replacing

LOCK, PLOT = ".lock", "training.png"
LIBRARIES = ("stlgym", "gymnasium", "numba", "numpy", "stable-baselines3", "torch")
FIXED = ("agent", "env", "options", "stl", "seed", "settings", "preset")  # what a resumed run keeps
CHECKPOINT_SECONDS = 5.0  # at least, between checkpoints
CHECKPOINT_SHARE = 0.02  # at most, of the time, for writing them
OnProgress = Callable[[Progress], Any]


def train(
    config: RunConfig | Description,
    folder: str | os.PathLike[str],
    resume: bool = False,
    on_progress: OnProgress | None = None,
) -> Run:
    """Train into a new or empty folder. With `resume`, a run that is there already goes on from its last checkpoint.

    A resumed run's config may differ in `steps`, `device` and `tensorboard`, and in nothing else. What `describe`
    made of a config trains without the files that it names.
    """
    with training(config, folder, resume, on_progress) as session:
        if session.config.agent in LEARNERS and (left := session.target - session.agent.steps) > 0:
            session.agent.learn(left, session.note)
    return Run(folder)


def describe(config: RunConfig) -> Description:
    """Read the files that a config names, and try its env and agent. This writes nothing."""
    config = config.plain()
    recipe, settings = Recipe.of(config.env, config.stl, config.options), config.settings
    if config.agent in LEARNERS and config.steps is not None:
        settings = {**settings, "training": {**settings.get("training", {}), "steps": config.steps}}
    with recipe.make() as env:
        agent = new_agent(config, env, settings, config.preset)
        configs = getattr(agent, "configs", {"planner": agent.planner} if hasattr(agent, "planner") else {})
        settings = as_json({table: asdict(values) for table, values in configs.items()})
        config = replace(config, steps=configs["training"].steps if config.agent in LEARNERS else 0)
        return Description(config, recipe, env.stl.names, settings, {name: version(name) for name in LIBRARIES})


@contextmanager
def training(
    given: RunConfig | Description,
    folder: str | os.PathLike[str],
    resume: bool = False,
    on_progress: OnProgress | None = None,
    render_mode: str | None = None,
) -> Iterator["Training"]:
    """Hold the folder while the block trains. If the block ends without an error, the run is finished."""
    folder = Path(os.path.expanduser(folder))
    config = given.config if isinstance(given, Description) else given.plain()
    if config.tensorboard:
        check_tensorboard()
    check_writable(folder)
    fresh = None
    if not (resume and (folder / CONFIG).exists()):
        _check_new(folder)
        fresh = given if isinstance(given, Description) else describe(config)
        folder.mkdir(parents=True, exist_ok=True)
    with _holding(folder):
        if fresh is not None:
            _check_new(folder)  # another process may have been quicker
            write_json(folder / CONFIG, fresh)
        for draft in folder.glob(f"{DRAFTS}*"):  # left by a kill
            shutil.rmtree(draft)
        run = Run(folder)
        _check_same(run, given if isinstance(given, Description) else config)
        with closing(Training(run, config, on_progress, render_mode)) as session:
            yield session
            session.finish()


def _check_new(folder: Path) -> None:
    if (folder / CONFIG).exists():
        raise InputError(f"{folder} holds a run, and a run never overwrites: add --resume, or name another folder")
    ours = (LOCK, DRAFTS)
    if folder.exists() and not (folder.is_dir() and all(path.name.startswith(ours) for path in folder.iterdir())):
        raise InputError(f"{folder} exists, and a run never overwrites: name a new or empty folder")


@contextmanager
def _holding(folder: Path) -> Iterator[None]:
    """The system gives the lock back when its process dies."""
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another process is training into {folder}: wait for it, or name another folder") from None
    try:
        yield
    finally:
        lock.release()


def _check_same(run: Run, given: RunConfig | Description) -> None:
    """A config's files are not read again unless their names have changed, so later edits of them do not matter."""
    old, config = run.description, given.config if isinstance(given, Description) else given
    changed = [name for name in FIXED if getattr(config, name) != getattr(old.config, name)]
    if not changed and given is config:
        return
    if not {"agent", "seed"} & {*changed}:
        new = given if isinstance(given, Description) else describe(config)
        if new.recipe.twin(old.recipe) and new.settings | {"training": {}} == old.settings | {"training": {}}:
            return
    how = [f"{name} = {getattr(old.config, name)!r:.200}, not {getattr(config, name)!r:.200}" for name in changed]
    raise InputError(
        f"{run.folder} was started with {'; '.join(how) or 'another scenario, spec or preset'}: "
        "resume it as it was, or name another folder"
    )


class Training:
    """An agent as of a run's last checkpoint. Pass `note` to its `learn`."""

    def __init__(self, run: Run, config: RunConfig, on_progress: OnProgress | None, render_mode: str | None) -> None:
        self.run, self.learns = run, config.agent in LEARNERS
        self.target = (config.steps if self.learns and config.steps is not None else run.config.steps) or 0
        self.config = replace(run.config, steps=self.target, device=config.device, tensorboard=config.tensorboard)
        self.env = run.make_env(render_mode)
        # The first checkpoint is written before any step, so steps without one mean that it was lost.
        begun = (run.folder / AGENT).exists() or bool(run.progress()["step"].any())
        if begun:
            self.agent = run.load_agent(self.env, config.device)
        else:
            self.agent = new_agent(self.config, self.env, run.description.settings)
        self._saved = step = self.step
        if self.target < min(step, run.config.steps or 0):
            raise InputError(f"{run.folder} has trained for {step:,} steps already: ask for more, not {self.target:,}")
        if self.learns:
            self.agent.configs["training"] = TrainingConfig(self.target)
        self.journal = Journal(run, step, begun, self.target, config.tensorboard, on_progress)
        if step < self.target or not run.finished:
            self._describe(finished=False)
        if not begun:
            with replacing(run.folder / SPEC) as draft:
                draft.write_text(run.description.recipe.spec, encoding="utf-8")
            self._checkpoint()
        self._next_checkpoint = perf_counter() + CHECKPOINT_SECONDS

    @property
    def step(self) -> int:
        return self.agent.steps if self.learns else 0

    def note(self, lesson: Lesson) -> None:
        if self.journal.note(lesson) and perf_counter() >= self._next_checkpoint:
            self._checkpoint()

    def finish(self) -> None:
        if self.step != self._saved:
            self._checkpoint()
        if not self.run.finished:
            if len(self.run.episodes()):
                from stlgym.experiments.training_plot import plot_training

                plot_training(self.run.folder / PLOT, self.run)
            self._describe(finished=True)

    def close(self) -> None:
        self.journal.close()
        self.env.close()

    def _checkpoint(self) -> None:
        start = perf_counter()
        self.journal.commit(self.step)
        if self.learns:
            self.agent.save(self.run.folder / AGENT)
        self._saved = self.step
        self._next_checkpoint = start + max(CHECKPOINT_SECONDS, (perf_counter() - start) / CHECKPOINT_SHARE)

    def _describe(self, finished: bool) -> None:
        self.run.description = replace(self.run.description, config=self.config, finished=finished)
        write_json(self.run.folder / CONFIG, self.run.description)
