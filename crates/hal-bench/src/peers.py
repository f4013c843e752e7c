"""Times what users would otherwise pick: a line names a function, and gets its seconds."""

import functools
import itertools
import sys
import time
from pathlib import Path
from typing import Any

import torch


def checkpoint(folder: str) -> float:
    from safetensors.torch import load_file

    start = time.perf_counter()
    shards = [load_file(it, device="cuda") for it in Path(folder).glob("*.safetensors")]
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    assert sum(it.nbytes for shard in shards for it in shard.values()) == 8 << 30
    return seconds


@functools.cache
def bert() -> Any:
    """all-MiniLM-L6-v2's architecture. Its time does not depend on its weights."""
    from transformers import BertConfig, BertModel

    config = BertConfig(
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=1536,
        attn_implementation="sdpa",
    )
    with torch.device("cuda"):
        return BertModel(config, add_pooling_layer=False).half().eval()


@functools.cache
def caller(batch: int, _index: int) -> tuple[Any, Any, Any]:
    """A stream, its graph, and the tensors that the graph uses."""
    model = bert()
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    ids = torch.randint(1000, 30000, (batch, 128), device="cuda")
    inputs = {
        "input_ids": ids,
        "token_type_ids": torch.zeros_like(ids),
        # Already in the form that attention takes, which saves PyTorch some kernels.
        "attention_mask": torch.zeros(batch, 1, 1, 128, device="cuda").half(),
    }
    torch.cuda.synchronize()
    with torch.inference_mode(), torch.cuda.stream(stream):
        eager = [model(**inputs).last_hidden_state for _ in range(3)][-1]
        with torch.cuda.graph(graph, stream=stream):
            output = model(**inputs).last_hidden_state
        graph.replay()
        assert torch.allclose(output, eager, atol=0.01)
    return stream, graph, (inputs, output)


def minilm(batch: str, callers: str, seconds: str) -> float:
    """The mean time per call. Each caller waits for one call before it makes the next."""
    graphs = [caller(int(batch), index) for index in range(int(callers))]
    start = time.perf_counter()
    end = start + float(seconds)
    calls = 0
    for stream, graph, _ in itertools.cycle(graphs):
        torch.cuda.set_stream(stream)
        stream.synchronize()
        graph.replay()
        calls += 1
        if time.perf_counter() > end:
            break
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


for line in sys.stdin:
    name, _, arguments = line.rstrip("\n").partition(" ")
    answer = minilm(*arguments.split()) if name == "minilm" else checkpoint(arguments)
    print(answer, flush=True)
