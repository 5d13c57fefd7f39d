"""A model for the benchmarks of recall and speculation: `python -m benchmarks.code_model FOLDER [key=value ...]`.

`tiny`, with an MTP layer, learns on rows of 1,024 tokens. Half are the Python source of the installed PyTorch, of which
every eighth file is held out, and half are that source with facts to recall. FOLDER/model is the result, and
FOLDER/draft the same with its draft tuned. The overrides apply to both runs.
"""

import subprocess
import sys
from pathlib import Path
from random import Random

import torch

import k3lab
from benchmarks.recall import FACT_TOKENS, haystack
from k3lab.callbacks.recall import filler_from
from k3lab.datamodules import DataConfig, PackedDataModule
from k3lab.datamodules.samples import Sample
from k3lab.datamodules.shards import ShardWriter

FILE_BYTES = range(2_000, 200_000)  # Larger files are mostly generated tables.
HELD_OUT = 8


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


def write_facts(folder: Path, data: PackedDataModule, tokens: int) -> None:
    """Texts of a whole row, a half, a quarter and so on get equal shares: recall is first learnt on short ones."""
    filler, random = filler_from(data, "train"), Random(0)
    longest = data.config.seq_len - 16  # Room for BOS and EOS, and for text that is encoded otherwise the second time.
    halvings = range((longest // (4 * FACT_TOKENS)).bit_length())
    weights = [2**halving for halving in halvings]
    count = tokens * sum(weights) // (longest * len(halvings)) + 1
    with ShardWriter(folder, "train", max_samples=1000) as writer:
        for index, halving in enumerate(random.choices(halvings, weights, k=count)):
            most = (longest >> halving) // (2 * FACT_TOKENS)
            ids, _ = haystack(
                data.tokenizer, filler, longest >> halving, random.randint(most - most // 4, most), random
            )
            writer.write(f"{index:06d}", Sample([data.tokenizer.decode(ids)]).to_files())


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
        write_facts(folder / "facts", data, tokens)
    sources = f"data.train={{code: {{shards: {folder}/train}}, facts: {{shards: {folder}/facts}}}}"
    fit("pretrain/tiny", *model, sources, f"data.tokenizer={folder}/tokenizer.json", f"run.dir={folder}/model")
    draft = [*rows, "data.batch_size=4", "data.num_workers=2", "trainer.max_steps=150", *overrides]
    fit("draft/tune", *draft, f"data.train={folder}/train", f"run.init_from={folder}/model", f"run.dir={folder}/draft")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
