"""A hit of the prefix cache against a miss, and a prompt of a million tokens: `python -m benchmarks.long_context`.

Weights and tokens are random, and the engine has its default settings. Each time runs from submitting the prompt to
holding its first token. Without a GPU, try `--recipe pretrain/quickstart --prefix 25600 --new 256 --longest 32768`.
"""

import argparse
import statistics
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

import k3lab
from benchmarks.decode import DEVICE, DTYPE, balance, calm
from k3lab.datamodules import Encoded
from k3lab.inference import Engine, Generation, Sampling
from k3lab.model import K3
from k3lab.model.accounting import count_parameters

LEAST_SPEED_UP = 20
WARM_UP_TOKENS = 8192
clock = time.perf_counter if DEVICE == "cuda" else time.process_time


def engine_for(model: K3, tokens: int, **settings: Any) -> Engine:
    tokenizer = SimpleNamespace(vocab_size=model.config.vocab_size, stop_ids=())
    return Engine(model, tokenizer, cache_tokens=tokens + 1, **settings)


def random_text(model: K3, length: int) -> Encoded:
    return Encoded(torch.randint(model.config.vocab_size, (length,)).tolist())


def first_token(engine: Engine, prompt: Encoded) -> tuple[float, Generation]:
    began = clock()
    (generation,) = engine.generate([prompt], Sampling(1))
    return clock() - began, generation


def hit_against_miss(model: K3, prefix: int, new: int) -> None:
    engine = engine_for(model, prefix + 8 * new + 2 * WARM_UP_TOKENS, prefix_cache=True, host_cache_bytes=8 * 2**30)
    warm_up, shared = random_text(model, WARM_UP_TOKENS), random_text(model, prefix)
    for _ in range(3):
        first_token(engine, warm_up.then(random_text(model, new)))
    engine.refresh()

    miss, missed = first_token(engine, shared.then(random_text(model, new)))
    print(f"\n{prefix:,} shared tokens and {new:,} new. A miss: {miss:.3f} s", flush=True)
    times, hits = zip(*(first_token(engine, shared.then(random_text(model, new))) for _ in range(5)), strict=True)
    hit = statistics.median(times)
    print(f"Hits, with {min(g.cached_tokens for g in hits):,} or more cached: {', '.join(f'{t:.3f}' for t in times)} s")
    print(f"The median is {miss / hit:.1f}× sooner (target {LEAST_SPEED_UP}×)", flush=True)

    prefixes, began = engine._scheduler.prefixes, clock()
    with torch.inference_mode():
        prefixes.make_room(prefixes.cache.max_pages)
    print(f"Evicting all to CPU memory: {clock() - began:.3f} s for {prefixes.host_bytes_used / 2**20:,.0f} MiB")
    back, _ = first_token(engine, shared.then(random_text(model, new)))
    print(f"A hit in CPU memory: {back:.3f} s, {miss / back:.1f}× sooner")
    _, again = first_token(engine, missed.prompt)
    gap = abs(again.log_probs[0] - missed.log_probs[0])
    print(f"The first prompt again, with {again.cached_tokens:,} cached: its log-probability moves by {gap:.1e}")
    print(f"Its token is {'the same' if again.tokens == missed.tokens else 'another'}", flush=True)


def longest_prompt(model: K3, length: int) -> None:
    engine, config = engine_for(model, max(length, WARM_UP_TOKENS)), model.config
    first_token(engine, random_text(model, WARM_UP_TOKENS))
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    seconds, generation = first_token(engine, random_text(model, length))
    layers, widths = config.mixers.count("mla"), config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
    attention = layers * config.num_attention_heads * widths * length**2
    print(f"\n{length:,} tokens: {seconds:.1f} s, {length / seconds:,.0f} tokens/s", end="; ")
    print(f"attention alone would make that {attention / seconds / 1e12:.3g} TFLOP/s")
    sizes = {
        "weights": sum(weight.nbytes for weight in model.parameters()),
        "MLA's rows": length * layers * (config.kv_lora_rank + config.qk_rope_head_dim) * DTYPE.itemsize,
    }
    if DEVICE == "cuda":
        sizes |= {
            "peak allocated": torch.cuda.max_memory_allocated(),
            "peak reserved": torch.cuda.max_memory_reserved(),
        }
    print(", ".join(f"{name} {size / 2**30:.2f} GiB" for name, size in sizes.items()))
    print(f"The next token's log-probability: {generation.log_probs[0]:.3f}", flush=True)


@torch.no_grad()
def main(recipe: str, prefix: int, new: int, longest: int) -> None:
    torch.manual_seed(0)
    config = replace(k3lab.load_recipe(recipe).model, vision_config=None, media_placeholder_token_id=None)
    with torch.device(DEVICE):
        model = K3(replace(config, max_position_embeddings=2**31)).to(DTYPE).eval()
    calm(model)
    balance(model, torch.randint(config.vocab_size, (4, 1024), device=DEVICE))
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{name}, torch {torch.__version__}: {recipe}, {count_parameters(model).total:,} parameters in {DTYPE}")
    if prefix:
        hit_against_miss(model, prefix, new)
    if longest:
        longest_prompt(model, longest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_context", description=__doc__)
    parser.add_argument("--recipe", default="pretrain/small", help="whose model to build")
    parser.add_argument("--prefix", type=int, default=400 * 1024, help="tokens that prompts share; 0 skips this part")
    parser.add_argument("--new", type=int, default=4096, help="tokens after those")
    parser.add_argument("--longest", type=int, default=2**20, help="tokens of the long prompt; 0 skips this part")
    main(**vars(parser.parse_args()))
