"""Recall against length, far beyond a model's training: `python -m benchmarks.recall RUN PICTURE.png`.

Facts lie at random depths in the run's validation text, and at its end each is asked for in turn, so that one long
prefill answers many questions. `benchmarks.code_model` trains a model that knows this game.
"""

import argparse
import math
import string
from pathlib import Path
from random import Random
from statistics import fmean

from matplotlib.figure import Figure

import k3lab
from k3lab.callbacks.recall import DIGITS, GUESSING_LOSS, KEY_LETTERS, filler_from
from k3lab.datamodules import Encoded, PackedDataModule, Tokenizer
from k3lab.inference import Engine

FACT_TOKENS = 14  # More than enough, even with a token for each byte.
FACTS = 32  # In each text.
TOKENS_FOR_A_LENGTH, TEXTS = 2**19, range(1, 9)


def haystack(
    tokenizer: Tokenizer, filler: list[int], length: int, facts: int, random: Random
) -> tuple[list[int], list[slice]]:
    """`length` tokens that end with the questions and their answers, and where those answers are."""
    keys: dict[str, None] = {}
    while len(keys) < facts:
        keys["".join(random.choices(string.ascii_uppercase, k=KEY_LETTERS))] = None
    values = ("".join(random.choices(string.digits, k=DIGITS)) for _ in keys)
    pairs = [(tokenizer.encode(f"${key}="), tokenizer.encode(value)) for key, value in zip(keys, values, strict=True)]
    end = tokenizer.encode(";\n")
    room = length - 2 * sum(len(question + answer + end) for question, answer in pairs)
    start = random.randrange(len(filler))
    text = filler[start : start + room]
    while len(text) < room:
        text += filler[: room - len(text)]
    for (question, answer), depth in zip(pairs, sorted(random.choices(range(room + 1), k=facts))[::-1], strict=True):
        text[depth:depth] = question + answer + end
    answers = []
    for question, answer in random.sample(pairs, facts):
        answers.append(slice(len(text) + len(question), len(text) + len(question) + len(answer)))
        text += question + answer + end
    return text, answers


def validation_text(run: Path, engine: Engine) -> list[int]:
    config, tokenizer = k3lab.load_recipe(run / "recipe.yaml").data, engine.tokenizer
    data = PackedDataModule(
        config, vocab_size=tokenizer.vocab_size, tokenizer=tokenizer, image_processor=engine.image_processor
    )
    return filler_from(data, "val")


def answer_losses(engine: Engine, filler: list[int], length: int, facts: int) -> list[float]:
    random, losses = Random(length), []
    for _ in range(min(max(TOKENS_FOR_A_LENGTH // length, TEXTS[0]), TEXTS[-1])):
        ids, answers = haystack(engine.tokenizer, filler, length - 1, facts, random)
        first = answers[0].start
        (score,) = engine.score([Encoded([engine.tokenizer.bos_id, *ids])], [len(ids) - first])
        losses += [-sum(score.log_probs[answer.start - first : answer.stop - first]) for answer in answers]
    return losses


def draw(curve: dict[int, tuple[float, float]], trained: int, picture: str) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2)
    labels = "chance of the right answer", "the answer's loss, nats"
    for axes, values, label in zip(panels, zip(*curve.values(), strict=True), labels, strict=True):
        axes.semilogx(list(curve), values, "o-")
        axes.axvline(trained, color="grey", linestyle=":", label="training length")
        ticks = [length for length in curve if math.log(length / trained, 4).is_integer()]
        axes.set_xticks(ticks, [f"{length // 1024:,}K" if length >= 1024 else str(length) for length in ticks])
        axes.set_xticks([], minor=True)
        axes.set(xlabel="context length", ylabel=label)
    panels[0].set_ylim(-0.03, 1.03)
    panels[1].axhline(GUESSING_LOSS, color="grey", linestyle="--", label="guessing")
    panels[1].legend(frameon=False)
    figure.savefig(picture, dpi=110)


def main(run: Path, picture: str, longest: int) -> None:
    engine, trained = k3lab.load_engine(run, prefill_tokens=32768), k3lab.load_recipe(run / "recipe.yaml").data.seq_len
    filler, facts = validation_text(run, engine), min(FACTS, trained // (2 * FACT_TOKENS))
    print(f"Trained on {trained:,} tokens; {facts} facts in each text, with {len(filler):,} tokens of filler")
    print("| Length | Questions | Chance of the right answer | Loss |\n|---|---|---|---|")
    curve = {}
    for length in (trained << power for power in range((longest // trained).bit_length())):
        losses = answer_losses(engine, filler, length, facts)
        chance, loss = curve[length] = fmean(math.exp(-loss) for loss in losses), fmean(losses)
        print(f"| {length:,} | {len(losses)} | {chance:.1%} | {loss:.2f} |", flush=True)
    draw(curve, trained, picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recall", description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("picture", help="the PNG file to write")
    parser.add_argument("--longest", type=int, default=2**20, help="tokens")
    main(**vars(parser.parse_args()))
