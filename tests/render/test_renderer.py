import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pygame
import pytest

from stlgym.errors import InputError
from stlgym.render import paint, theme
from stlgym.render.arena import Arena
from stlgym.render.panel import Panel, number
from stlgym.render.renderer import Renderer, areas
from stlgym.render.scene import Layout, Movers, Overlay, Shape

ARENA, PANEL = areas(Layout("", (0, 0, 20, 20), (), 0.1, 200))


def count(frame, colour, area=None):
    part = frame if area is None else frame[area.top : area.bottom, area.left : area.right]
    return int((part == colour).all(-1).sum())


def colour_at(frame, scene, point):
    x, y = Arena(scene.layout, ARENA).pixels(point).astype(int)
    return tuple(frame[y, x])


def test_each_frame_is_a_new_contiguous_array(scene_of):
    renderer = Renderer()
    first = renderer.draw(scene_of())
    kept = first.copy()
    first[:] = 0
    assert (first.shape, first.dtype, first.flags.c_contiguous) == ((480, 800, 3), np.uint8, True)
    assert np.array_equal(renderer.draw(scene_of()), kept)


def test_cached_layers_leave_no_trace(scene_of):
    scene = scene_of()
    moved = replace(scene.layout, shapes=(Shape("goal", "circle", (4, 4, 2), "target"),))
    decided = tuple(replace(r, verdict=True, violation=None) for r in scene.requirements)
    renderer = Renderer()
    for other in (
        replace(scene, requirements=decided),
        replace(scene, layout=moved),
        replace(scene, overlay=Overlay()),
    ):
        before = renderer.draw(scene)
        after = renderer.draw(other)
        assert np.array_equal(after, Renderer().draw(other))
        assert not np.array_equal(after, before)


def test_things_are_where_the_state_puts_them(scene_of):
    scene = replace(scene_of(), overlay=Overlay(), movers=None)
    frame = Renderer().draw(scene)
    assert colour_at(frame, scene, scene.ego.trail[-1]) == pytest.approx(theme.INK, abs=4)
    assert colour_at(frame, scene, (6.7, 12)) == theme.mix(theme.FLOOR, theme.VERMILION, 0.2)
    assert Arena(scene.layout, ARENA).pixels((0, 20)) == pytest.approx((ARENA.left + 8, ARENA.top + 8))


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("seen", [True, False])
def test_a_mover_has_its_modes_colour_and_is_hollow_in_a_dropout(scene_of, mode, seen):
    movers = Movers(np.array([[[15.9, 11]], [[16, 11]]]), np.zeros(1), np.array([mode]), np.array([seen]))
    scene = replace(scene_of(), overlay=Overlay(), movers=movers)
    expected = theme.MODES[mode] if seen else theme.FLOOR
    assert colour_at(Renderer().draw(scene), scene, (16.02, 11)) == pytest.approx(expected, abs=6)


@pytest.mark.parametrize("field", ["plans", "chosen", "futures", "expert", "caption"])
def test_each_overlay_field_shows_alone(scene_of, field):
    scene = scene_of()
    plain = Renderer().draw(replace(scene, overlay=Overlay()))
    frame = Renderer().draw(replace(scene, overlay=Overlay(**{field: getattr(scene.overlay, field)})))
    assert (frame != plain)[: ARENA.bottom].any(-1).sum() > 50


def test_safe_and_unsafe_plans_differ_in_shape(scene_of):
    scene, plan = scene_of(), np.linspace((2, 18), (12, 18), 11)[None]
    plain = Renderer().draw(replace(scene, overlay=Overlay()))
    frames = (Renderer().draw(replace(scene, overlay=Overlay(plan, np.array([safe])))) for safe in (True, False))
    line, dots = (np.flatnonzero((frame != plain)[: ARENA.bottom].any((0, 2))) for frame in frames)
    assert np.count_nonzero(np.diff(dots) > 5) >= 8 > 2 >= np.count_nonzero(np.diff(line) > 5)


def test_rollouts_that_diverge_stay_on_the_map(scene_of):
    scene = scene_of()
    plans = scene.overlay.plans.copy()
    plans[0, 5], plans[1, 5], plans[2, 5] = np.nan, np.inf, 1e30
    wild = Overlay(plans, chosen=np.zeros((0, 2)), futures=np.zeros((2, 5, 0, 2)))
    frames = [Renderer().draw(replace(scene, overlay=overlay)) for overlay in (wild, Overlay())]
    assert np.array_equal(*(frame[: PANEL.bottom, PANEL.left :] for frame in frames))


def test_an_overlay_of_the_wrong_shape_is_refused():
    with pytest.raises(InputError, match=r"Overlay.plans must have shape \[K, H, 2\], not \[4, 3, 7\]"):
        Overlay(plans=np.zeros((4, 3, 7)))
    with pytest.raises(InputError, match="one flag for each of the 4 plans"):
        Overlay(plans=np.zeros((4, 3, 2)), safe=np.ones(3, bool))


@pytest.mark.parametrize("requirements", [1, 5, 9, 30, 200])
def test_any_number_of_long_requirements_stays_in_the_panel(scene_of, requirements):
    scene = scene_of(requirements, name="long\0_" * 500)
    frame, empty = Renderer().draw(scene), Renderer().draw(scene_of(0))
    rows = Panel(scene, PANEL).rows
    assert len(rows) == min(requirements, 31)
    assert all(PANEL.contains(row.chart) and row.chart.height >= 10 for row in rows)
    assert np.array_equal(frame[:, ARENA.right : PANEL.left - 2], empty[:, ARENA.right : PANEL.left - 2])
    assert np.array_equal(frame[:, PANEL.right + 1 :], empty[:, PANEL.right + 1 :])
    if requirements > 31:
        assert all(row.requirement.verdict is False for row in rows)


def test_a_violation_is_marked_at_its_moment(scene_of):
    scene = scene_of()
    chart = Panel(scene, PANEL).rows[1].chart
    bottom = Renderer().draw(scene)[chart.bottom - 1, chart.left : chart.right]
    (column,) = np.flatnonzero((bottom == theme.VERMILION).all(-1))
    assert column / chart.width == pytest.approx(scene.requirements[1].violation.step / 200, abs=0.01)


@pytest.mark.parametrize("margin", [np.nan, np.inf, -np.inf, 0.0, 1e308, -5e-324])
def test_extreme_margins_stay_in_their_row(scene_of, margin):
    scene = scene_of(2)
    odd = replace(scene.requirements[0], margins=np.full(120, margin), value=margin)
    frame = Renderer().draw(replace(scene, requirements=(odd, scene.requirements[1])))
    below = Panel(scene, PANEL).rows[0].area.bottom
    assert np.array_equal(frame[below:], Renderer().draw(scene)[below:])


def test_one_bad_step_of_a_long_episode_shows(scene_of):
    scene = scene_of(1, samples=20_000, steps=20_000)
    margins = np.ones(20_000)
    margins[12_345] = -1
    requirement = replace(scene.requirements[0], margins=margins, verdict=False)
    frame = Renderer().draw(replace(scene, requirements=(requirement,))).astype(int)
    chart = Panel(scene, PANEL).rows[0].chart
    part = frame[chart.centery + 10 : chart.bottom, chart.left : chart.right]
    assert (part[..., 0] - part[..., 2] > 50).any()


def test_numbers_keep_their_sign_when_tiny():
    assert [number(x).replace("\N{MINUS SIGN}", "-") for x in (1.234, -1e-4, -0.0, 1234.5, -np.inf)] == [
        "+1.23",
        "-0.00",
        "+0.00",
        "+1234",
        "-∞",
    ]


def test_frames_survive_other_code_quitting_pygame(scene_of):
    renderer = Renderer()
    before = renderer.draw(scene_of())
    pygame.quit()
    paint._lettering.cache_clear()
    assert np.array_equal(renderer.draw(scene_of()), before)
    assert count(before, theme.INK, PANEL) > 100


def test_plain_state_needs_no_pygame_and_pygame_prints_no_banner():
    code = (
        "import sys, stlgym.render.scene, stlgym.render.video; assert 'pygame' not in sys.modules;"
        "import stlgym.render.renderer"
    )
    clean = {key: value for key, value in os.environ.items() if not key.startswith("PYGAME")}
    result = subprocess.run([sys.executable, "-c", code], env=clean, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
