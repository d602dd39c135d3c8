"""A short run of benchmarks/fuzz.py, which also keeps it working."""

from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest


@pytest.mark.parametrize("target", ["spec", "scenario"])
def test_each_input_gives_a_result_or_our_error(target, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    outcomes = Counter(import_module("fuzz").run_case(target, 0, case, tmp_path / "input") for case in range(150))
    assert min(outcomes["result"], outcomes["refused"]) >= 10
