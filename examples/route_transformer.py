"""Four routers in a byte-level mixture-of-experts Transformer, on a stream of text whose topic changes.

python examples/route_transformer.py [--experts 4] [--folder my_texts] [--seeds 0 1 2] [--out results.csv]
"""

import math
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Literal

import pandas as pd
import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional

from stlgym import InputError
from stlgym.files import check_output, replacing
from stlgym.nn import PrototypeRouter

Router = Literal["learned", "random", "fixed", "horizon"]
Order = Literal["topics", "adversarial"]

# The language reference in English, tables of code pages, tables of entities, and three kinds of code.
PACKAGES = ("pydoc_data", "encodings", "html", "asyncio", "email", "xml")
WIDTH, HEADS, LAYERS, HIDDEN, EMBEDDING = 64, 4, 2, 128, 16
CONTEXT, BATCH = 64, 8  # bytes in a window; windows in a step
HOLD_EVERY, MOST_HELD = 10, 64  # one window in ten is held out, and so many of a topic's are scored
ROUNDS = 2  # times that each topic comes up
LEARNING_RATE, BALANCE, TEMPERATURE = 3e-3, 0.01, 0.5
STRETCH = 20  # steps over which each reading of the statistics is taken
COLUMNS = {
    "stream_perplexity": "Perplexity, stream",
    "final_perplexity": "Perplexity, at the end",
    "load_imbalance": "Load imbalance",
    "switch_rate": "Switch rate",
    "mean_loss": "Mean loss",
    "worst_decile_loss": "Worst decile",
    "bound": "Bound",
}


@dataclass
class Options:
    folder: Path | None = None
    """Each file or subfolder in it is a topic. The default is six packages of Python's standard library."""
    experts: Literal[4, 8] = 8
    top_k: Literal[1, 2] = 1
    gamma: float = 0.999
    """Of the fixed router."""
    steps: int = 720
    """Of 512 bytes each, shared equally among the topics."""
    routers: tuple[Router, ...] = ("learned", "random", "fixed", "horizon")
    orders: tuple[Order, ...] = ("topics", "adversarial")
    seeds: tuple[int, ...] = (0,)
    out: Path | None = None
    """A CSV file for the result of each run."""
    force: bool = False
    """Replace that file if it exists."""
    show: Path | None = None
    """Print the table of such a file, and run nothing."""


class Mixture(nn.Module):
    """A feed-forward layer of experts. Under every router, each byte costs `top_k` experts' work."""

    def __init__(self, kind: Router, options: Options) -> None:
        super().__init__()
        self.kind, count = kind, options.experts
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH)) for _ in range(count)
        )
        self.logits = nn.Linear(WIDTH, count)  # made for every router, so that a seed gives all the same first weights
        self.router = PrototypeRouter(
            WIDTH,
            count,
            EMBEDDING,
            top_k=options.top_k,
            temperature=TEMPERATURE,
            learn_temperature=True,
            gamma=options.gamma if kind == "fixed" else None,
            ball="normalise",
            history=STRETCH * BATCH * CONTEXT,
        )

    def forward(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """h [B, WIDTH] -> the output [B, WIDTH], and the router's own term of the loss."""
        if self.kind in ("fixed", "horizon"):
            (experts, weights, *_), penalty = self.router(h), h.new_zeros(())
        else:
            experts, weights, penalty = self._route_without_prototypes(h)
        chosen, order = experts.flatten().sort(stable=True)
        rows = order // self.router.top_k
        shares = h[rows].split(chosen.bincount(minlength=len(self.experts)).tolist())
        # An idle expert gets no gradient, so that the optimiser's momentum does not move it either.
        outputs = torch.cat([expert(share) for expert, share in zip(self.experts, shares, strict=True) if len(share)])
        return torch.zeros_like(h).index_add(0, rows, outputs * weights.flatten()[order, None]), penalty

    def _route_without_prototypes(self, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count, top_k = len(self.experts), self.router.top_k
        if self.kind == "random":
            experts = torch.rand(len(h), count).topk(top_k).indices
            weights, penalty = torch.full(experts.shape, 1 / top_k), h.new_zeros(())
        else:  # with the Switch Transformer's load-balancing loss
            chances = self.logits(h).softmax(-1)
            weights, experts = chances.topk(top_k)
            weights = weights if top_k == 1 else weights / weights.sum(-1, keepdim=True)
            penalty = BALANCE * count * (experts[:, 0].bincount(minlength=count) / len(h)) @ chances.mean(0)
        if self.training:  # prototypes follow these choices and decide nothing, so that the statistics are the same
            p = self.router.embed(h).detach()
            self.router.record(experts[:, 0], self.router.attachment_loss(p, experts)[:, 0])
            self.router.update(p, experts)
        return experts, weights, penalty


class Block(nn.Module):
    def __init__(self, kind: Router, options: Options) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge, self.norm, self.mixture = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), Mixture(kind, options)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [B, T, WIDTH] -> the same shape, and the router's term of the loss."""
        query, key, value = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        mixed, penalty = self.mixture(self.norm(x).flatten(0, 1))
        return x + mixed.view_as(x), penalty


class Transformer(nn.Module):
    def __init__(self, kind: Router, options: Options) -> None:
        super().__init__()
        self.bytes = nn.Parameter(0.1 * torch.randn(256, WIDTH))
        self.places = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(Block(kind, options) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """windows [B, CONTEXT + 1] -> the mean cross-entropy of each next byte, and the routers' terms."""
        x, penalties = functional.embedding(windows[:, :-1], self.bytes) + self.places, []
        for block in self.blocks:
            x, penalty = block(x)
            penalties.append(penalty)
        return functional.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten()), sum(penalties)


def find_topics(folder: Path | None) -> dict[Path, list[Path]]:
    """The files of each topic, by name. Hidden ones are left out."""
    if folder is None:
        library = Path(sysconfig.get_path("stdlib"))
        return {library / name: sorted((library / name).rglob("*.py")) for name in PACKAGES}
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}: give one that holds a file or a subfolder for each topic")
    topics: dict[Path, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.is_file() and not any(part.startswith(".") for part in parts):
            topics.setdefault(folder / parts[0], []).append(path)
    if len(topics) < 2:
        raise InputError(f"{folder} needs a file or a subfolder for each of 2 or more topics, and has {len(topics)}")
    return topics


def read_topic(topic: Path, files: Iterable[Path], steps: int) -> tuple[Tensor, Tensor]:
    """Batches [steps, BATCH, CONTEXT + 1] in the text's order, and held-out windows. A short text starts again."""
    size, text = CONTEXT + 1, bytearray()
    needed, least = math.ceil(steps * BATCH / (HOLD_EVERY - 1)) * HOLD_EVERY * size, HOLD_EVERY * size
    for path in files:
        with path.open("rb") as file:
            text += file.read(needed - len(text))
    if len(text) < least:
        raise InputError(f"{topic} has {len(text)} bytes, and a topic needs {least}: add text to it, or move it away")
    windows = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, size, size)
    held = torch.arange(len(windows)) % HOLD_EVERY == HOLD_EVERY - 1
    stream, spare = windows[~held], windows[held]
    return stream[torch.arange(steps * BATCH).view(steps, BATCH) % len(stream)], spare[:: -(-len(spare) // MOST_HELD)]


def opposite_pairs(topics: list[Tensor]) -> Iterator[tuple[int, ...]]:
    """The two topics whose bytes' frequencies differ the most, then two of the rest, and so on."""
    shares = torch.stack([topic.flatten().bincount(minlength=256) / topic.numel() for topic in topics])
    apart, left = torch.cdist(shares, shares, p=1).tolist(), set(range(len(topics)))
    for pair in sorted(combinations(range(len(topics)), 2), key=lambda pair: -apart[pair[0]][pair[1]]):
        if left.issuperset(pair):
            left -= set(pair)
            yield pair
    yield from ((topic,) for topic in left)


def arrange(topics: list[Tensor], order: Order) -> Tensor:
    """The same batches [steps, BATCH, CONTEXT + 1] in either order.

    "topics" takes one topic after another. "adversarial" takes a pair of opposites at a time, and alternates between
    them at every step, as the sequence that reaches the attachment bound does.
    """
    groups = [(topic,) for topic in range(len(topics))] if order == "topics" else list(opposite_pairs(topics))
    rounds = torch.stack(topics, 1).tensor_split(ROUNDS)  # [steps, topics, BATCH, CONTEXT + 1] each
    return torch.cat([part[:, list(group)].flatten(0, 1) for part in rounds for group in groups])


def run(kind: Router, stream: Tensor, held: list[Tensor], seed: int, options: Options) -> dict[str, float]:
    """One pass. Each batch is scored before it is learned from, and every topic's held-out text at the end."""
    torch.manual_seed(seed)
    model, start = Transformer(kind, options), time.process_time()
    optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    routers, losses, readings = [block.mixture.router for block in model.blocks], [], []
    for stretch in stream.split(STRETCH):
        for windows in stretch:
            loss, penalty = model(windows)
            optimiser.zero_grad()
            (loss + penalty).backward()
            optimiser.step()
            losses.append(loss.item())
        for router in routers:
            readings.append(router.statistics())
            router.reset_statistics()
    with torch.no_grad():
        final = torch.stack([model.eval()(windows)[0] for windows in held]).mean()
    scores = {"stream_perplexity": math.exp(sum(losses) / len(losses)), "final_perplexity": final.exp().item()}
    return scores | pd.DataFrame(readings).mean().to_dict() | {"cpu_seconds": time.process_time() - start}


def compare(options: Options) -> pd.DataFrame:
    """A row for each order, router and seed."""
    found = find_topics(options.folder)
    if options.steps < ROUNDS * len(found):
        raise InputError(f"{len(found)} topics need --steps {ROUNDS * len(found)} or more, not {options.steps}")
    topics, held = zip(*(read_topic(*topic, options.steps // len(found)) for topic in found.items()), strict=True)
    rows, settings = [], {"experts": options.experts, "top_k": options.top_k, "steps": options.steps}
    for seed, order, kind in product(options.seeds, options.orders, options.routers):
        result = run(kind, arrange(list(topics), order), list(held), seed, options)
        name = f"fixed {options.gamma:g}" if kind == "fixed" else kind
        rows.append(settings | {"order": order, "router": name, "seed": seed} | result)
        print(f"seed {seed}, {order}, {name}: perplexity {result['stream_perplexity']:.2f}", file=sys.stderr)
    return pd.DataFrame(rows)


def table(results: pd.DataFrame) -> str:
    """Means over the seeds, with the standard deviation of each perplexity."""
    lines = [f"| Experts | Order | Router | {' | '.join(COLUMNS.values())} |", "|---" * (3 + len(COLUMNS)) + "|"]
    for names, runs in results.groupby(["experts", "order", "router"], sort=False):
        cells = [
            f"{runs[key].mean():.2f}" + (f" ± {runs[key].std():.2f}" if "perplexity" in key and len(runs) > 1 else "")
            for key in list(COLUMNS)[:-1]
        ]
        lines.append(f"| {' | '.join([*map(str, names), *cells])} | {runs['bound'].mean():.3f} |")
    return "\n".join(lines)


def read_results(path: Path) -> pd.DataFrame:
    try:
        return pd.read_csv(path, usecols=["experts", "order", "router", *COLUMNS], dtype=dict.fromkeys(COLUMNS, float))
    except ValueError as error:
        raise InputError(f"{path} is not a file that --out wrote: {error}") from None


def main(options: Options) -> None:
    if options.show is not None:
        print(table(read_results(options.show)))
        return
    if not (options.seeds and options.routers and options.orders) or not all(0 <= s < 2**32 for s in options.seeds):
        raise InputError("give at least one router, one order and one seed, with seeds from 0 to 4294967295")
    if not 0 <= options.gamma <= 1:
        raise InputError(f"--gamma must be from 0 to 1, not {options.gamma}")
    if options.out is not None:
        check_output(options.out, options.force)
    results = compare(options)
    print(table(results))
    if options.out is not None:
        with replacing(options.out) as draft:
            results.to_csv(draft, index=False, float_format="%.5g")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the model is too small to gain from more
    try:
        main(tyro.cli(Options, description=__doc__))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
