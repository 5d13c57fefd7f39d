"""Do the kernels train as the PyTorch references do? `python -m benchmarks.same_curve TRAIN_SHARDS VAL_SHARDS`."""

import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.fit import run_fit

SEEDS = range(3)
SETTINGS = (
    *("model.vision_config=null", "data.seq_len=1024", "data.batch_size=8", "data.num_workers=0"),
    *("trainer.max_steps=200", "trainer.val_check_interval=50", "trainer.limit_val_batches=8"),
)


def curve(train: str, val: str, kernels: str, seed: int) -> dict[int, float]:
    with tempfile.TemporaryDirectory() as scratch:
        settings = f"data.train={train}", f"data.val={val}", f"run.kernels={kernels}", f"run.seed={seed}"
        rows = run_fit("pretrain/tiny", Path(scratch) / "run", *SETTINGS, *settings)
    return {int(row["step"]): row["val/loss"] for row in rows if "val/loss" in row}


def main(train: str, val: str) -> None:
    with ThreadPoolExecutor(2 * len(SEEDS)) as pool:  # Nothing is timed, so the runs share the card.
        runs = [[pool.submit(curve, train, val, kernels, seed) for seed in SEEDS] for kernels in ("triton", "torch")]
        kernels, references = ([run.result() for run in side] for side in runs)
    print("| Step | Kernels | References | Deviation over seeds | Largest gap for one seed |\n|---|---|---|---|---|")
    for step in kernels[0]:
        ours, theirs = ([losses[step] for losses in side] for side in (kernels, references))
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        figures = statistics.mean(ours), statistics.mean(theirs), statistics.stdev(theirs), gap
        print(f"| {step} | " + " | ".join(f"{figure:.3f}" for figure in figures) + " |")


if __name__ == "__main__":
    main(*sys.argv[1:])
