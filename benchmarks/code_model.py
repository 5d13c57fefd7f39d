"""A model for the benchmarks of recall and speculation: `python -m benchmarks.code_model FOLDER [key=value ...]`.

`tiny`, with an MTP layer, learns on rows of 1,024 tokens. Half are the Python source of the installed PyTorch, of which
every eighth file is held out, and half are that source with facts to recall. A brief run on the shortest such
texts comes first. FOLDER/model is the result, and FOLDER/draft the same with its draft tuned, unless the overrides,
which apply to every run, take the MTP layer away.
"""

import math
import subprocess
import sys
from pathlib import Path
from random import Random

import torch

import k3lab
from benchmarks.recall import FACT_TOKENS, KEYS, Haystacks
from k3lab.callbacks.recall import filler_from
from k3lab.datamodules import DataConfig, PackedDataModule, Tokenizer
from k3lab.datamodules.samples import Sample
from k3lab.datamodules.shards import ShardWriter

FILE_BYTES = range(2_000, 200_000)  # Larger files are mostly generated tables.
HELD_OUT = 8
# A small model first learns to look a fact up where there are one or two. Among code, it takes many times as long.
SHORTEST, PRIMER_STEPS = 24, 600


def write_code(folder: Path, size: int) -> None:
    """About `size` bytes, or all that there is."""
    files = sorted(file for file in Path(torch.__file__).parent.rglob("*.py") if file.stat().st_size in FILE_BYTES)
    Random(0).shuffle(files)
    with ShardWriter(folder / "val", "val") as val, ShardWriter(folder / "train", "train", max_samples=100) as train:
        for index, file in enumerate(files):
            text = file.read_text(encoding="utf-8")
            (train if index % HELD_OUT else val).write(f"{index:06d}", Sample([text]).to_files())
            if (size := size - len(text)) < 0 and index >= HELD_OUT:
                break


def write_facts(folder: Path, haystacks: Haystacks, tokenizer: Tokenizer, lengths: list[int], tokens: int) -> None:
    """Each length gets an equal share of the tokens."""
    random, counts = Random(0), [tokens / len(lengths) / length for length in lengths]
    with ShardWriter(folder, "train", max_samples=1000) as writer:
        for index, length in enumerate(random.choices(lengths, counts, k=math.ceil(sum(counts)))):
            most = min(KEYS, length // (2 * FACT_TOKENS))
            ids, _ = haystacks.draw(length, random.randint(most // 2, most), random)
            writer.write(f"{index:06d}", Sample([tokenizer.decode(ids)]).to_files())


def fit(recipe: str, *overrides: str) -> None:
    subprocess.run([sys.executable, "-m", "k3lab", "fit", recipe, *overrides], check=True)


def main(folder: Path, overrides: list[str]) -> None:
    rows = ["data.seq_len=1024", f"data.val={folder}/val", "trainer.limit_val_batches=4", "loggers=null"]
    model = [*rows, "data.batch_size=12", "trainer.max_steps=900", "trainer.val_check_interval=null", "callbacks=null"]
    model += ["model.vision_config=null", "model.num_nextn_predict_layers=1", *overrides]
    recipe = k3lab.load_recipe("pretrain/tiny", model)
    if not (folder / "facts").exists():
        tokens = recipe.max_steps * recipe.data.batch_size * recipe.data.seq_len // 2
        write_code(folder, 8 * tokens)
        config = DataConfig(str(folder / "train"), seq_len=recipe.data.seq_len)
        data = PackedDataModule(config, vocab_size=recipe.model.vocab_size, work_dir=folder)
        data.prepare_data()
        haystacks = Haystacks(data.tokenizer, filler_from(data, "train"))
        longest = config.seq_len - 16  # Room for BOS and EOS, and for text that is encoded otherwise the second time.
        lengths = [longest >> halving for halving in range((longest // SHORTEST).bit_length())]
        write_facts(folder / "pairs", haystacks, data.tokenizer, [SHORTEST], PRIMER_STEPS * config.seq_len)
        write_facts(folder / "facts", haystacks, data.tokenizer, lengths, tokens)
    model.append(f"data.tokenizer={folder}/tokenizer.json")
    primer = [f"data.train={folder}/pairs", "data.val=null", "data.batch_size=1", f"trainer.max_steps={PRIMER_STEPS}"]
    fit("pretrain/tiny", *model, *primer, "optim.schedule=wsd", f"run.dir={folder}/primer")
    sources = f"data.train={{code: {{shards: {folder}/train}}, facts: {{shards: {folder}/facts}}}}"
    fit("pretrain/tiny", *model, sources, f"run.init_from={folder}/primer", f"run.dir={folder}/model")
    if not recipe.model.num_nextn_predict_layers:
        return
    draft = [*rows, "data.batch_size=4", "data.num_workers=2", "trainer.max_steps=150", *overrides]
    fit("draft/tune", *draft, f"data.train={folder}/train", f"run.init_from={folder}/model", f"run.dir={folder}/draft")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
