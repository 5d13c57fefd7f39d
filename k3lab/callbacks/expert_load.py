"""How evenly the routers spread tokens over their experts."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from k3lab.callbacks.common import ends_step, k3_module, save_figure


class ExpertLoad(Callback):
    """Logs, over all ranks and micro-batches of a step, and draws the last step as `expert_load.png`.

    `experts/max_vio` is the busiest expert's load over the mean, minus 1, averaged over layers; `max_vio_worst` is the
    worst layer's. `experts/idle` counts the experts, in all layers, that got no token.
    """

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        module = k3_module(pl_module)
        due = ends_step(trainer, batch_idx) and module.is_logged(trainer.global_step)
        if due and (load := _relative_load(pl_module)) is not None:
            violation = load.amax(-1) - 1
            module.log_reduced(
                {
                    "experts/max_vio": violation.mean().item(),
                    "experts/max_vio_worst": violation.max().item(),
                    "experts/idle": (load == 0).sum().item(),
                }
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and (load := _relative_load(pl_module)) is not None:
            figure = Figure(figsize=(8, 4), layout="constrained")
            axes = figure.subplots()
            image = axes.imshow(load.numpy(), aspect="auto", cmap="RdBu_r", vmin=0, vmax=2, interpolation="nearest")
            axes.set(title=f"Expert load at step {trainer.global_step}", xlabel="expert", ylabel="MoE layer")
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
            figure.colorbar(image, label="tokens ÷ the layer's mean", extend="max")
            save_figure(trainer, figure, "expert_load.png")


def _relative_load(module: LightningModule) -> Tensor | None:
    report = k3_module(module).last_step
    if report is None or report.expert_load is None or not report.tokens:
        return None
    load = report.expert_load.cpu().double()
    return load / load.mean(-1, keepdim=True)
