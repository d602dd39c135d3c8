"""The inside of a run's process: it takes orders, a line each, from its standard input, and answers with a line."""

import gc
import json
import os
import shutil
import sys
import threading
import traceback
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import stlgym
from stlgym.errors import InputError


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a run prints is no answer
    orders: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()
    while True:
        order, folder = orders.get()
        print(json.dumps(carry_out(order, Path(folder))), file=answers, flush=True)
        gc.collect()  # an agent's replay may hang in a cycle


def _listen(orders: "SimpleQueue[Any]") -> None:
    """The input ends when the parent does, however it dies, and then so does this process."""
    folder = None
    try:
        for line in sys.stdin:
            order, folder = json.loads(line)
            orders.put((order, folder))
        if folder is not None:
            shutil.rmtree(Path(folder).parent, ignore_errors=True)
    finally:
        os._exit(1)


def carry_out(order: dict[str, Any], folder: Path) -> tuple[str, str] | None:
    """None, or the message and traceback of the run's failure."""
    try:
        _run(order, folder)
    except Exception as error:
        message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return message, traceback.format_exc()
    return None


def _run(order: dict[str, Any], folder: Path) -> None:
    """Train `description` into the folder and evaluate it; or only evaluate the run at the path `trained`."""
    if order["version"] != stlgym.__version__:
        raise InputError(f"this worker has stlgym {stlgym.__version__}: install {order['version']}, as the sweep has")
    from pydantic import TypeAdapter

    from stlgym.agents.catalogue import LEARNERS
    from stlgym.experiments.results import evaluate_run
    from stlgym.experiments.runs import Description, Run
    from stlgym.experiments.training import LIBRARIES, train

    versions = {name: version(name) for name in LIBRARIES}
    description = TypeAdapter(Description).validate_python(order["description"] | {"versions": versions})
    if description.config.agent in LEARNERS:
        import torch

        torch.set_num_threads(order["threads"])
    run = train(description, folder) if order["trained"] is None else Run(order["trained"])
    evaluate_run(run, order["episodes"], order["evaluation_seed"], device=description.config.device)
