"""`fit` on `tiny`, with and without CUDA graphs: `python -m benchmarks.small_models TEXT_SHARDS`."""

import sys

from benchmarks.fit import time_fit


def main(text: str) -> None:
    lines = ["| Tokens a step | Launches, tokens/s | Graphs, tokens/s | Ratio |", "|---|---|---|---|"]
    for rows in (4, 16):
        settings = f"data.train={text}", "model.vision_config=null", f"data.batch_size={rows}"
        launched, graphed = (
            time_fit("pretrain/tiny", 80, *settings, f"run.cuda_graphs={on}").tokens_per_s for on in (False, True)
        )
        lines.append(f"| {rows} × 2048 | {launched / 1e3:.0f}k | {graphed / 1e3:.0f}k | {graphed / launched:.2f}× |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
