"""What the offline engines accept, what they give back, and how they refuse."""

import copy
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

from stlgym import Spec, SpecError

SPEC = Spec("G[0,1] (x > 0 and y < 5)")
X, Y, TRACE = [3.0, 1.0, 2.0, 4.0], [0.0, 0.0, 6.0, 2.0], [1.0, -1.0, -1.0, 3.0]


def read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        pd.Series,
        read_only,
        lambda values: [int(value) for value in values],
        lambda values: np.array(values, np.uint8),
        lambda values: np.array(values, ">f8"),
        lambda values: np.array(values, object),
        lambda values: np.array(values[::-1])[::-1],
        lambda values: np.repeat(values, 2)[::2],
        lambda values: pd.Series(values, dtype="Int64"),
        np.ma.array,
    ],
)
def test_any_sequence_of_numbers(form):
    signals = {"x": form(X), "y": form(Y)}
    before = copy.deepcopy(signals)
    for _ in range(2):
        trace = SPEC.trace(signals)
        assert (trace.tolist(), trace.dtype) == (TRACE, np.float64)
        assert (SPEC.robustness(signals), SPEC.satisfied(signals)) == (1.0, True)
    assert all(np.array_equal(signals[name], before[name]) for name in signals)


def test_tables_and_their_unused_columns():
    frame = pd.DataFrame({"x": X, "y": Y, "note": list("abcd"), "gap": math.nan, 7: 0})
    assert SPEC.trace(frame).tolist() == TRACE
    assert SPEC.trace(frame[["x", "y"]].to_records()).tolist() == TRACE


def test_booleans_and_constant_signals():
    assert Spec("on > 0.5 and k > 0").trace({"on": [True, False], "k": 0.25}).tolist() == [0.25, -0.5]
    assert Spec("s_next true").trace({"x": [[0, 0]]}).tolist() == [[math.inf, -math.inf]]


@pytest.mark.parametrize("tau", [None, 0.1])
def test_batch_axes_broadcast(device, tau):
    random = np.random.default_rng(0)
    x, y, k = random.normal(size=(3, 1, 6)), random.normal(size=(4, 6)), random.normal(size=(3, 1, 1))
    spec = Spec("F[0,2] (x > k) or y > 0")
    expected = [[spec.trace({"x": x[i, 0], "y": y[j], "k": k[i, 0, 0]}, tau) for j in range(4)] for i in range(3)]
    np.testing.assert_allclose(spec.trace({"x": x, "y": y, "k": k}, tau), expected)
    mixed = {"x": torch.tensor(x, device=device), "y": y.tolist(), "k": k}
    np.testing.assert_allclose(spec.trace(mixed, tau).cpu(), expected)
    assert spec.robustness(mixed, tau, lengths=[6, 5, 4, 3]).shape == spec.satisfied(mixed).shape == (3, 4)


@pytest.mark.parametrize("tau", [None, 0.1])
def test_a_batch_of_no_traces(device, tau):
    assert SPEC.trace({"x": np.zeros((0, 4)), "y": Y}, tau).shape == (0, 4)
    x = torch.zeros(0, 4, device=device, requires_grad=True)
    SPEC.robustness({"x": x, "y": Y}, tau).sum().backward()
    assert x.grad.shape == (0, 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_tensors_keep_their_dtype_and_device(device, dtype):
    signals = {name: torch.tensor(values, dtype=dtype, device=device) for name, values in (("x", X), ("y", Y))}
    trace, verdict = SPEC.trace(signals), SPEC.satisfied(signals)
    assert trace.tolist() == TRACE
    assert trace.dtype == SPEC.robustness(signals, 0.1).dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert (trace.device.type, verdict.device.type, verdict.dtype) == (device, device, torch.bool)
    assert [signals["x"].tolist(), signals["y"].tolist()] == [X, Y]


def test_float32_arrays_give_float32():
    assert SPEC.trace({"x": np.float32(X), "y": np.float32(Y)}).dtype == np.float32
    assert SPEC.trace({"x": np.float32(X), "y": np.float64(Y)}).dtype == np.float64


@pytest.mark.parametrize(
    ("signals", "options", "message"),
    [
        ({"x": X}, {}, "unknown signal 'y'"),
        ([X, Y], {}, "must map names"),
        ({"x": X, "y": Y[:3]}, {}, "'y' has 3 steps but 'x' has 4"),
        ({"x": X, "y": [1.0]}, {}, "'y' has 1 steps but 'x' has 4"),
        ({"x": X, "y": np.array(Y)[:, None]}, {}, "time is the last axis"),
        ({"x": [X] * 2, "y": [Y] * 3}, {}, "does not broadcast"),
        ({"x": [X, X[:2]], "y": Y}, {}, "'x' is not one array.*lengths="),
        ({"x": [], "y": []}, {}, "'x' is empty"),
        ({"x": np.zeros(0), "y": np.zeros(0)}, {}, "'x' is empty"),
        ({"x": 1.0, "y": 2.0}, {}, "no signal has a time axis"),
        ({"x": list("abcd"), "y": Y}, {}, "'x' holds str"),
        ({"x": np.array(X) * 1j, "y": Y}, {}, "'x' holds complex"),
        (pd.DataFrame([[1, 2, 3]], columns=["x", "y", "x"]), {}, "several columns named 'x'"),
        ({"x": X, "y": [0.0, 0.0, 0.0, math.nan]}, {}, "'y' is NaN at time step 3"),
        ({"x": X, "y": [0.0, None, 0.0, 0.0]}, {}, "'y' is NaN at time step 1"),
        ({"x": X, "y": pd.Series([0, 0, None, 0], dtype="Int64")}, {}, "'y' is NaN at time step 2"),
        ({"x": X, "y": np.ma.masked_greater(Y, 5)}, {}, "'y' is NaN at time step 2"),
        ({"x": X, "y": torch.tensor([Y, [0, math.nan, 0, 0]])}, {"lengths": [4, 2]}, r"step 1 of trace \[1\]"),
        *[({"x": X, "y": Y}, {"tau": tau}, "tau must be") for tau in (0, -1.0, math.nan, math.inf, "1", True)],
        *[({"x": [X] * 2, "y": Y}, {"lengths": bad}, "between 1 and") for bad in ([0, 4], [2, 5], [-1, 1])],
        *[({"x": [X] * 2, "y": Y}, {"lengths": bad}, "whole numbers") for bad in ([1.5, 2], [True, True], "ab")],
        ({"x": [X] * 2, "y": Y}, {"lengths": [1, 2, 3]}, "one number for each trace"),
    ],
)
def test_bad_input_is_named(signals, options, message):
    with pytest.raises(SpecError, match=message):
        SPEC.robustness(signals, **options)


@pytest.mark.parametrize("text", ["sqrt(x) > 0 or x > 0", "min(log(x), 1) > 0", "sqrt(x) ^ 0 > 0"])
def test_nan_made_by_a_predicate_is_named(text):
    spec = Spec(text)
    for evaluate in (spec.robustness, spec.trace, spec.satisfied):
        with pytest.raises(SpecError, match=r"predicate '.*\(x\).*' is NaN at time step 2"):
            evaluate({"x": [1.0, 4.0, -1.0]})


def test_nan_late_in_a_long_trace_is_given_its_own_time():
    x = np.ones(200_000)
    x[150_001] = math.nan
    with pytest.raises(SpecError, match="time step 150001"):
        Spec("G[0,5] x > 0").trace({"x": x})


def test_threads_do_not_share_scratch_memory():
    batches = [{"x": values, "y": -values} for values in np.random.default_rng(0).normal(size=(16, 200, 100))]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(SPEC.trace, batches)), [SPEC.trace(batch) for batch in batches])


def test_numpy_input_never_imports_torch():
    code = "import stlgym, sys; stlgym.Spec('G x > 0').trace({'x': [[1, 2]]}, tau=0.1); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
