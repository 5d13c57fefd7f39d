"""Rank 0's work before training: check everything, take the folder, and settle the tokenizer."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from k3lab.checkpoints import checkpoints_in
from k3lab.config.recipe import Draft
from k3lab.config.schema import Recipe
from k3lab.datamodules import PackedDataModule, Tokenizer
from k3lab.datamodules.files import write_atomically
from k3lab.errors import UserError
from k3lab.model import ModelConfig
from k3lab.pretrained import read_pretrained
from k3lab.runs.console import say, warn
from k3lab.runs.costs import estimate_costs, refuse_what_cannot_fit
from k3lab.runs.folder import RunFolder
from k3lab.runs.inheritance import inherited_config
from k3lab.runs.plugins import check_plugins
from k3lab.runs.resume import History, is_finished, prepare_to_resume, read_history
from k3lab.runs.summary import say_results
from k3lab.vision import ImageProcessor


@dataclass(frozen=True)
class Plan:
    """All that a rank needs to train."""

    recipe: Recipe
    model: ModelConfig  # The recipe's, fitted to the tokenizer.
    tokenizer: Tokenizer
    image_processor: ImageProcessor | None
    checkpoint: Path | None = None
    step: int = 0


def make_plan(draft: Draft, device: torch.device, held: ExitStack, *, restart: bool) -> Plan | None:
    """None if the run has already finished. The folder stays locked until `held` closes."""
    inherited = inherited_config(draft, restart=restart)
    recipe = draft.resolve(inherited)
    folder = RunFolder(recipe.run.dir)
    folder.refuse_other_peoples_files()
    # Before the lock, which is a file too: a finished run is left exactly as it is.
    history = read_history(folder) if folder.summary.exists() and not restart else None
    if history and history.summary and is_finished(folder, history, recipe):
        say("run", f"{folder.path} has already finished. Raise trainer.max_steps to go on, or --restart to start over")
        say_results(folder, history.summary)
        return None

    check_plugins(recipe)
    refuse_what_cannot_fit(estimate_costs(recipe), device)
    resumable = not restart and checkpoints_in(folder.path)
    data = PackedDataModule(
        replace(recipe.data, tokenizer=None) if resumable else recipe.data,  # a checkpoint carries its tokenizer
        vocab_size=recipe.model.vocab_size,
        image_processor=_image_processor(recipe.model, None),
    )
    data.check()
    given = (None, None) if resumable else _inherit_preprocessing(recipe)

    held.enter_context(folder.locked())
    say("run", str(folder.path))
    history = None if restart else read_history(folder)
    if history:
        return None if is_finished(folder, history, recipe) else _resume(folder, history, recipe)
    if folder.holds_a_run and (restart or not folder.has_recipe(recipe)):
        why = "" if restart else ", which had other settings and no checkpoint,"
        say("restart", f"the earlier run{why} is now in {folder.set_aside()}")
        held.enter_context(folder.locked())
    folder.write_recipe(recipe)
    if inherited:
        write_atomically(
            folder.inherited, json.dumps({"init_from": str(recipe.run.init_from), "model": inherited.to_dict()})
        )
        if ignored := draft.model_settings_replaced_by(inherited):
            say("model", f"inherited from {recipe.run.init_from}, in place of the recipe's {', '.join(ignored)}")
    return _start(folder, recipe, *given)


def _start(folder: RunFolder, recipe: Recipe, tokenizer: Tokenizer | None, processor: ImageProcessor | None) -> Plan:
    trains_one = tokenizer is None and recipe.data.tokenizer is None
    if trains_one and recipe.run.init_from:
        warn(
            f"{recipe.run.init_from} has no tokenizer.json, so a new one is trained; data.tokenizer names an existing one"
        )
    data = PackedDataModule(
        recipe.data,
        vocab_size=recipe.model.vocab_size,
        tokenizer=tokenizer,
        image_processor=_image_processor(recipe.model, processor),
        work_dir=folder.path,
    )
    data.prepare_data()
    tokenizer = data.tokenizer
    if data.image_processor:
        data.image_processor.save_pretrained(folder.path)

    origin = "trained on data.train" if trains_one else f"from {recipe.data.tokenizer or recipe.run.init_from}"
    grows = tokenizer.vocab_size > recipe.model.vocab_size
    growth = f"; model.vocab_size grows from {recipe.model.vocab_size:,} to hold them" if grows else ""
    say("tokenizer", f"{tokenizer.vocab_size:,} tokens, {origin}{growth}")
    model = replace(
        recipe.model,
        vocab_size=max(recipe.model.vocab_size, tokenizer.vocab_size),
        bos_token_id=tokenizer.bos_id,
        eos_token_id=tokenizer.eos_id,
        pad_token_id=tokenizer.pad_id,
        media_placeholder_token_id=tokenizer.media_pad_id,
    )
    return Plan(recipe, model, tokenizer, data.image_processor)


def _resume(folder: RunFolder, history: History, recipe: Recipe) -> Plan:
    prepare_to_resume(folder, history, recipe)
    folder.write_recipe(recipe)
    saved = history.saved_model
    processor = ImageProcessor.from_dict(saved["image_processor"]) if saved["image_processor"] else None
    model, tokenizer = ModelConfig.from_dict(saved["model"]), Tokenizer.from_json(saved["tokenizer"])
    return Plan(recipe, model, tokenizer, processor, history.checkpoint, history.step)


def _inherit_preprocessing(recipe: Recipe) -> tuple[Tokenizer | None, ImageProcessor | None]:
    if recipe.run.init_from is None:
        return None, None
    source = read_pretrained(recipe.run.init_from, recipe.run.trust_code)
    named = recipe.data.tokenizer
    if source.tokenizer and named and Tokenizer.from_file(named).to_json() != source.tokenizer.to_json():
        raise UserError(
            f"data.tokenizer ({named}) is not the tokenizer of {recipe.run.init_from}, whose embeddings would then "
            "stand for other tokens. Set data.tokenizer=null to inherit it"
        )
    return source.tokenizer, source.image_processor


def _image_processor(model: ModelConfig, inherited: ImageProcessor | None) -> ImageProcessor | None:
    """One that cuts pictures as this model's tower reads them."""
    if (vision := model.vision_config) is None:
        return None
    rows, columns = vision.merge_kernel_size
    if rows != columns:
        raise UserError(f"model.vision_config.merge_kernel_size must be square to train on, not [{rows}, {columns}]")
    processor = inherited or ImageProcessor()
    frames = min(processor.temporal_merge_kernel_size, vision.init_pos_emb_time)
    return replace(processor, patch_size=vision.patch_size, merge_kernel_size=rows, temporal_merge_kernel_size=frames)
