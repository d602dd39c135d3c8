"""The examples of new users find what they are meant to."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_a_log_and_a_wrapped_env_show_the_same_fault(tmp_path, capfd):
    results = runpy.run_path(str(EXAMPLES / "check_and_wrap.py"))["main"](tmp_path)
    checked, wrapped, mended = capfd.readouterr().out.replace("careful:", "hasty:").split("hasty:")
    for report in (checked, wrapped):
        assert "door_open holds at t = 3.6, but abs(speed) < 0.05 fails" in report
        assert "broken from t = 3.6 to 4.1" in report
    assert "VIOLATED: 81 samples, dt = 0.1" in checked and "note" not in checked
    assert "VIOLATED" not in mended
    hasty, careful = results["hasty"], results["careful"]
    assert (hasty["is_success"], hasty["cost"]) == (False, 6)  # one for each sample of that stretch
    assert (careful["is_success"], careful["cost"]) == (True, 0)
    assert careful["return"] > hasty["return"] > 0


def test_the_gate_and_the_router_help_a_model_of_ones_own():
    results = runpy.run_path(str(EXAMPLES / "own_model.py"))["main"]()
    plain, gated = results["no rule"], results["STL gate"]
    assert gated["squared error"] < 0.85 * plain["squared error"]
    assert gated["belief in a crash"] < 0.4 * plain["belief in a crash"]
    assert min(plain["routed by kind"], gated["routed by kind"]) > 0.99
