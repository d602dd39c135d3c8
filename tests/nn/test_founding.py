import copy

import pytest
import torch

from stlgym.errors import InputError
from stlgym.nn.founding import Founder
from stlgym.nn.router import PrototypeRouter

WINDOW, STAY = 10, 100
CENTRES = 0.7 * torch.eye(6)


def embeddings(tasks, noise=0.1):
    """Means over a sliding window, so that some straddle each shift."""
    points = CENTRES[tasks].repeat_interleave(STAY, 0)
    points = torch.cat([points[:1].repeat(WINDOW - 1, 1), points])
    points += noise * torch.randn(points.shape, generator=torch.Generator().manual_seed(0))
    return points.unfold(0, WINDOW, 1).mean(-1)


def trained(tasks, slots=6, noise=0.1):
    founder = Founder(PrototypeRouter(6, slots, start_empty=True), window=WINDOW)
    stream, experts, parents = founder.start(), [], []
    for p in embeddings(tasks, noise):
        stream, parent = founder.learn(stream, p[None])
        experts.append(int(stream.expert))
        parents += [] if parent is None else [parent]
    return founder, torch.tensor(experts).view(len(tasks), STAY), parents


@pytest.mark.parametrize("noise", [0.0, 0.02, 0.12])
def test_each_task_gets_one_expert_and_finds_it_again(noise):
    tasks = [0, 1, 0, 2, 1, 2, 0]
    _, experts, parents = trained(tasks, noise=noise)
    assert len(parents) == 2
    assert (experts[:, 35:] == torch.tensor(tasks)[:, None]).all()
    assert (experts.flatten().diff() != 0).sum() == len(tasks) - 1


def test_the_threshold_follows_the_noise_and_no_shift_founds_nothing():
    quiet, loud = trained([0] * 8, noise=0.05)[0], trained([0] * 8, noise=0.2)[0]
    assert loud.thresholds()[0] / quiet.thresholds()[0] == pytest.approx(4, rel=0.05)
    assert quiet.router.founded.sum() == loud.router.founded.sum() == 1


def test_windows_that_straddle_a_shift_move_no_prototype():
    founder, _, _ = trained([0, 1, 0, 1], noise=0.0)
    torch.testing.assert_close(founder.router.prototypes[:2], CENTRES[:2])


def test_with_all_slots_taken_the_expert_unused_the_longest_is_replaced():
    _, experts, _ = trained([0, 1, 0, 2, 0], slots=2)
    assert experts[:, -1].tolist() == [0, 1, 0, 1, 0]


def test_a_new_expert_takes_the_slot_that_the_caller_spares():
    founder, _, _ = trained([0, 1])
    stream = founder.start()
    for _ in range(founder.patience):
        stream, parent = founder.learn(stream, CENTRES[[2]], slot=1)
    assert parent is not None and stream.expert == 1 and founder.router.founded.sum() == 2
    torch.testing.assert_close(founder.router.prototypes[1], CENTRES[2])


def test_following_ignores_a_blip_takes_a_return_and_learns_nothing():
    founder, _, _ = trained([0, 1])
    saved = copy.deepcopy(founder.state_dict())
    streams = founder.start(4)
    for step in range(40):
        blip = CENTRES[0 if 5 <= step < 8 else 1]
        streams = founder.follow(streams, torch.stack([blip, CENTRES[0], CENTRES[3], CENTRES[0] + 0.5 * CENTRES[3]]))
        assert streams.expert[0] == 1
    assert streams.expert.tolist() == [1, 0, 1, 0]
    assert (streams.calm > 0).tolist() == [True, True, False, False]
    torch.testing.assert_close(founder.state_dict(), saved, rtol=0, atol=0)


def test_bad_use_is_refused():
    router = PrototypeRouter(6, 2, start_empty=True)
    with pytest.raises(InputError, match=r"patience must be above window \(30\)"):
        Founder(router, window=30, patience=5)
    with pytest.raises(InputError, match="start_empty=True"):
        Founder(PrototypeRouter(6, 2))
    founder = Founder(router)
    with pytest.raises(InputError, match="one stream"):
        founder.learn(founder.start(2), CENTRES[:2])
    with pytest.raises(InputError, match="NaN"):
        founder.learn(founder.start(), CENTRES[:1] * torch.nan)
