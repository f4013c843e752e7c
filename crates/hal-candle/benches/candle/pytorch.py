"""A Llama's step written for speed in PyTorch: joined products, a fixed cache and a CUDA graph.

Each line of input is `graph` or `compiled`, and is answered with the seconds of that way's tokens.
"""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

LAYERS, WIDTH, HEADS, KEY_HEADS, HIDDEN, VOCABULARY, START, END = map(int, sys.argv[1:])
HEAD = WIDTH // HEADS
CAPACITY = 1 << (END - 1).bit_length()

torch.set_grad_enabled(False)
torch.set_default_device("cuda")
torch.set_default_dtype(torch.bfloat16)


def matrix(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns) * columns**-0.5


def new_layer() -> list[Tensor]:
    return [
        torch.ones(WIDTH),
        matrix((HEADS + 2 * KEY_HEADS) * HEAD, WIDTH),
        matrix(WIDTH, WIDTH),
        matrix(2 * HIDDEN, WIDTH),
        matrix(WIDTH, HIDDEN),
        torch.randn(2, KEY_HEADS, CAPACITY, HEAD),
    ]


def layer(x: Tensor, place: list[Tensor], weights: list[Tensor]) -> Tensor:
    position, cos, sin, mask = place
    scale, project, output, up, down, cache = weights
    heads = linear(rms_norm(x, [WIDTH], scale), project).view(-1, HEAD)
    turning = heads[: HEADS + KEY_HEADS]
    turned = torch.addcmul(turning * cos, turning.roll(HEAD // 2, 1), sin)
    cache[0].index_copy_(1, position, turned[HEADS:, None])
    cache[1].index_copy_(1, position, heads[HEADS + KEY_HEADS :, None])
    queries = turned[:HEADS].view(KEY_HEADS, -1, HEAD)
    scores = torch.baddbmm(mask, queries, cache[0].mT, alpha=HEAD**-0.5)
    x = x + linear((scores.softmax(-1) @ cache[1]).view(1, WIDTH), output)
    gate, value = linear(rms_norm(x, [WIDTH], scale), up).chunk(2, 1)
    return x + linear(silu(gate) * value, down)


def main() -> None:
    embedding = matrix(VOCABULARY, WIDTH)
    layers = [new_layer() for _ in range(LAYERS)]
    rates = torch.logspace(0, -5, HEAD // 2, dtype=torch.float32)
    angles = torch.outer(torch.arange(CAPACITY), rates)
    cos = angles.cos().repeat(1, 2).bfloat16()
    sin = torch.cat([-angles.sin(), angles.sin()], 1).bfloat16()
    masks = torch.full([CAPACITY, CAPACITY], -torch.inf).triu(1)
    token, position = torch.tensor([1]), torch.tensor([0])

    def step(run_layer: Callable[..., Tensor]) -> None:
        x = embedding[token]
        place = [position, cos[position], sin[position], masks[position]]
        for weights in layers:
            x = run_layer(x, place, weights)
        token.copy_(linear(rms_norm(x, [WIDTH], layers[0][0]), embedding).argmax(1))
        position.add_(1)

    graphs = {}
    for way, run_layer in [("graph", layer), ("compiled", torch.compile(layer))]:
        step(run_layer)
        step(run_layer)
        graphs[way] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[way]):
            step(run_layer)
        graphs[way].replay()

    for line in sys.stdin:
        graph = graphs[line.strip()]
        position.fill_(START)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(START, END):
            graph.replay()
            token.item()
        print(time.perf_counter() - start, flush=True)


main()
