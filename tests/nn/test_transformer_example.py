import runpy
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from stlgym import InputError

ROOT = Path(__file__).parents[2]
example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "route_transformer.py")))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "b").mkdir()
    texts = {"a.txt": "ab", "b/1.txt": "xy", "b/2.txt": "yx", "c.md": "abb", ".hidden": "?"}
    for name, word in texts.items():
        (tmp_path / name).write_text(word * 500)
    return tmp_path


def test_every_router_learns_the_standard_library_and_the_file_gives_the_same_table(tmp_path, capsys):
    out = tmp_path / "results.csv"
    example.main(example.Options(steps=24, experts=4, orders=("adversarial",), out=out))
    results = pd.read_csv(out)
    assert list(results.router) == ["learned", "random", "fixed 0.999", "horizon"]
    assert results.final_perplexity.max() < 256 / 3
    assert results.switch_rate[1] == pytest.approx(3 / 4, abs=0.03)
    assert (results.mean_loss < results.worst_decile_loss).all()
    capsys.readouterr()
    example.main(example.Options(show=out))
    assert capsys.readouterr().out.count("| 4 | adversarial |") == 4
    with pytest.raises(InputError, match="--force"):
        example.main(example.Options(out=out))


def test_both_orders_hold_the_same_batches_and_the_adversarial_one_alternates_opposites(folder):
    topics = [example.read_topic(*topic, steps=4)[0] for topic in example.find_topics(folder).items()]
    for order, expected in {"topics": "001122001122", "adversarial": "010122010122"}.items():
        stream = example.arrange(topics, order)
        for number, topic in enumerate(topics):
            assert torch.equal(stream[[digit == str(number) for digit in expected]], topic)


def test_held_out_text_is_never_in_the_stream(tmp_path):
    path = tmp_path / "counted"
    path.write_bytes(bytes(window for window in range(25) for _ in range(example.CONTEXT + 1)))
    stream, held = example.read_topic(path, [path], steps=9)
    assert held.unique().tolist() == [9, 19]
    assert set(stream.unique().tolist()) == set(range(25)) - {9, 19}


@pytest.mark.parametrize("kind", ["learned", "horizon"])
def test_a_block_sees_no_later_byte_and_mixes_the_experts_that_were_chosen(kind):
    torch.manual_seed(0)
    block, x = example.Block(kind, example.Options(top_k=2)), torch.randn(2, 9, example.WIDTH)
    block(x)
    torch.testing.assert_close(block.eval()(x)[0][:, :5], block(x[:, :5])[0])
    mixture, h = block.mixture, x[0]
    experts, weights = (mixture.router if kind == "horizon" else mixture._route_without_prototypes)(h)[:2]
    outputs = torch.stack([expert(h) for expert in mixture.experts], 1).take_along_dim(experts[..., None], 1)
    torch.testing.assert_close(mixture(h)[0], (weights[..., None] * outputs).sum(1))


def test_a_folder_that_cannot_serve_is_named(folder):
    (folder / "empty.txt").touch()
    for options, message in [
        ({"folder": folder / "none"}, "there is no folder"),
        ({"folder": folder}, "empty.txt has 0 bytes"),
        ({"folder": folder / "b", "steps": 3}, "2 topics need --steps 4"),
        ({"show": folder / "a.txt"}, "not a file that --out wrote"),
    ]:
        with pytest.raises(InputError, match=message):
            example.main(example.Options(**options))
