"""What a sweep file means, and what is wrong with a bad one."""

import pytest

from stlgym import InputError, run_sweep
from stlgym.experiments.sweep.plan import plan_sweep

HEAD = 'agents = ["straight", "oracle"]\nenvs = ["ReachAvoid-v0", "crossing"]\nseeds = [3, 4]\n'


def plan(folder, text):
    (folder / "sweep.toml").write_text(text, encoding="utf-8")
    return {str(job.entry.place): job.description for job in plan_sweep(folder / "sweep.toml")}


def test_the_product_is_restricted_and_later_layers_win(tmp_path):
    runs = plan(
        tmp_path,
        HEAD
        + """
        options.sensing = {noise = 0.5, dropout = 0.1}
        [per_agent.oracle]
        envs = ["stlgym/Crossing-v0"]
        settings.planner = {horizon = 5, futures = 2}
        [variants.default]
        [variants.foggy]
        seeds = [4]
        options.sensing.dropout = 0.9
        per_agent.oracle.settings.planner.horizon = 7
        """,
    )
    combinations = [("ReachAvoid", "straight"), ("Crossing", "straight"), ("Crossing", "oracle")]
    rounds = [("default", 3), ("default", 4), ("foggy", 4)]
    assert list(runs) == [f"{env}/{name}/{agent}/seed{seed}" for name, seed in rounds for env, agent in combinations]
    foggy, plain = runs["Crossing/foggy/oracle/seed4"], runs["Crossing/default/oracle/seed3"]
    assert foggy.recipe.scenario["sensing"] == {"noise": 0.5, "dropout": 0.9}
    assert [(one.settings["planner"]["horizon"], one.config.seed) for one in (plain, foggy)] == [(5, 3), (7, 4)]
    assert foggy.settings["planner"]["futures"] == 2


def test_paths_start_from_the_file_and_their_content_is_taken_along(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "yard.toml").write_text("steps = 17")
    (tmp_path / "parts" / "slow.stl").write_text("always speed < 0.25")
    (tmp_path / "parts" / "brief.toml").write_text("planner.horizon = 3")
    text = 'agents=["oracle"]\nenvs=["parts/yard.toml"]\nseeds=[0]\nstl="parts/slow.stl"\npreset="parts/brief.toml"'
    run = plan(tmp_path, "\ufeff" + text)["yard/default/oracle/seed0"]
    assert (run.recipe.scenario["steps"], run.recipe.spec) == (17, "always speed < 0.25")
    assert run.settings["planner"]["horizon"] == 3


def test_any_name_stays_inside_the_folder(tmp_path):
    names = ["../up", "..", "a/b", "a b", "\N{SNOWMAN}", "_replaced"]
    variants = "".join(f'[variants."{name}"]\n' for name in names)
    places = plan(tmp_path, f'agents = ["still"]\nenvs = ["ReachAvoid"]\nseeds = [0]\n{variants}')
    assert len(places) == len(names)
    assert all(len(parts := place.split("/")) == 4 and parts[1][0].isalnum() for place in places)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there are no agents"),
        ("agents = [", "not valid TOML"),
        (HEAD.replace("[3, 4]", "5"), "seeds: write a list"),
        (HEAD.replace("[3, 4]", "[]"), "seeds: a list must hold from 1"),
        (HEAD.replace("[3, 4]", "[3, 3]"), "3 is listed twice"),
        (HEAD.replace("[3, 4]", "[true]"), "seeds: must be a whole number"),
        (HEAD.replace("[3, 4]", str(list(range(2501)))), "10,000 runs at most"),
        (HEAD.replace("oracle", "orcale"), "did you mean 'oracle'"),
        (HEAD.replace("crossing", "Crosing-v0"), "did you mean 'Crossing-v0'"),
        (HEAD.replace("crossing", "reachavoid"), "would share a folder"),
        (HEAD + "episode = 5", "episode: unknown key, did you mean 'episodes'"),
        (HEAD + "[variants.a]\nepisodes = 5", "move it above the first"),
        (HEAD + "[variants.a]\n[variants.A]", "would share a folder"),
        (HEAD + '[variants."a\\u001b"]', "printable characters"),
        (HEAD + "[per_agent.sac]\nsteps = 5", "per_agent: 'sac' is not among the sweep's agents"),
        (HEAD + '[variants.a]\nenvs = ["Patrol"]', "variants.a.envs: 'Patrol' is not among"),
        (HEAD + '[per_agent.oracle]\nseeds=[3]\n[variants.a]\nagents=["oracle"]\nseeds=[4]', "leave no run"),
        (HEAD + '[variants.a]\nagents = ["oracle"]', "no run for 'straight'"),
        (HEAD + '[variants.a]\n[variants.b]\nstl = "always sped < 1"', "in the variant 'b': .*sped"),
        (HEAD + "per_agent.oracle.settings.planner.plan = 64", "oracle on ReachAvoid-v0: .*'plans'"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_is_refused_before_anything_is_written(tmp_path, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(InputError, match=rf"sweep\.toml: .*{message}"):
        run_sweep(tmp_path / "sweep.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()
