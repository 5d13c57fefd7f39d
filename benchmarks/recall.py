"""Recall against length, far beyond a model's training: `python -m benchmarks.recall RUN PICTURE.png`.

Facts lie at random depths in the run's validation text, and at its end each is asked for in turn, so that one long
prefill answers many questions. `benchmarks.code_model` trains a model that knows this game.
"""

import argparse
import math
import re
from pathlib import Path
from random import Random
from statistics import fmean

from matplotlib.figure import Figure

import k3lab
from k3lab.callbacks.recall import filler_from
from k3lab.datamodules import Encoded, PackedDataModule, Tokenizer
from k3lab.errors import UserError
from k3lab.inference import Engine

KEYS, VALUES = 128, 64  # Words to draw from.
FACT_TOKENS = 5  # At most.
FACTS = 32  # In each text.
TOKENS_FOR_A_LENGTH, TEXTS = 2**19, range(1, 9)


def rare_words(tokenizer: Tokenizer, count: int) -> list[int]:
    """Each is one token. A small model takes far longer to match a key that is spelt in several."""
    texts = enumerate(tokenizer.decode([token]) for token in range(tokenizer.vocab_size))
    words = [token for token, text in texts if re.fullmatch(" [A-Za-z]+", text) and tokenizer.encode(text) == [token]]
    if len(words) < count:
        raise UserError(f"the tokenizer has {len(words)} whole words, and recall needs {count}: raise vocab_size")
    return words[-count:]


class Haystacks:
    """Facts such as `$ graph shard;` in a filler text."""

    def __init__(self, tokenizer: Tokenizer, filler: list[int]) -> None:
        words = rare_words(tokenizer, KEYS + VALUES)
        self.filler, self.keys, self.values = filler, words[:KEYS], words[KEYS:]
        self.opening, self.ending = tokenizer.encode("$"), tokenizer.encode(";\n")

    def draw(self, length: int, count: int, random: Random) -> tuple[list[int], list[int]]:
        """`length` tokens that end with the facts again, in another order, and the places of the values there."""
        keys = random.sample(self.keys, count)
        facts = [[*self.opening, key, random.choice(self.values), *self.ending] for key in keys]
        room, start = length - 2 * sum(map(len, facts)), random.randrange(len(self.filler))
        text = self.filler[start : start + room]
        while len(text) < room:
            text += self.filler[: room - len(text)]
        for fact, depth in zip(facts, sorted(random.choices(range(room + 1), k=count), reverse=True), strict=True):
            text[depth:depth] = fact
        answers = []
        for fact in random.sample(facts, count):
            answers.append(len(text) + len(self.opening) + 1)
            text += fact
        return text, answers


def validation_text(run: Path, engine: Engine) -> list[int]:
    config, tokenizer = k3lab.load_recipe(run / "recipe.yaml").data, engine.tokenizer
    data = PackedDataModule(
        config, vocab_size=tokenizer.vocab_size, tokenizer=tokenizer, image_processor=engine.image_processor
    )
    return filler_from(data, "val")


def answer_losses(engine: Engine, haystacks: Haystacks, length: int, facts: int) -> list[float]:
    random, losses = Random(length), []
    for _ in range(min(max(TOKENS_FOR_A_LENGTH // length, TEXTS[0]), TEXTS[-1])):
        ids, answers = haystacks.draw(length - 1, facts, random)
        first = answers[0]
        (score,) = engine.score([Encoded([engine.tokenizer.bos_id, *ids])], [len(ids) - first])
        losses += [-score.log_probs[answer - first] for answer in answers]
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
    panels[1].axhline(math.log(VALUES), color="grey", linestyle="--", label="guessing")
    panels[1].legend(frameon=False)
    figure.savefig(picture, dpi=110)


def main(run: Path, picture: str, longest: int) -> None:
    engine, trained = k3lab.load_engine(run, prefill_tokens=32768), k3lab.load_recipe(run / "recipe.yaml").data.seq_len
    filler, facts = validation_text(run, engine), min(FACTS, trained // (4 * FACT_TOKENS))
    print(f"Trained on {trained:,} tokens; {facts} facts in each text, with {len(filler):,} tokens of filler")
    print("| Length | Questions | Chance of the right answer | Loss |\n|---|---|---|---|")
    haystacks, curve = Haystacks(engine.tokenizer, filler), {}
    for length in (trained << power for power in range((longest // trained).bit_length())):
        losses = answer_losses(engine, haystacks, length, facts)
        chance, loss = curve[length] = fmean(math.exp(-loss) for loss in losses), fmean(losses)
        print(f"| {length:,} | {len(losses)} | {chance:.1%} | {loss:.2f} |", flush=True)
    draw(curve, trained, picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recall", description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("picture", help="the PNG file to write")
    parser.add_argument("--longest", type=int, default=2**20, help="tokens")
    main(**vars(parser.parse_args()))
