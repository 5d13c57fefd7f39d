import json
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from k3lab.vision import ImageError, VisionConfig, VisionEncoder
from k3lab.vision.attention import PackedAttention
from k3lab.vision.layout import PatchLayout, resample
from tests.vision.helpers import GRIDS, SMALL, random_patches


@pytest.mark.parametrize("case", ["image", "video"])
def test_every_stage_matches_the_official_code(golden, case):
    official = json.loads((golden / "config.json").read_text())["vision_config"]
    config = VisionConfig(
        **{field.name: official[field.name] for field in fields(VisionConfig) if field.name in official}
    )
    encoder = VisionEncoder(config, official["text_hidden_size"])
    weights = load_file(golden / "model.safetensors")
    encoder.load_state_dict({name: value for name, value in weights.items() if not name.startswith("language_model")})
    cases, seen = load_file(golden / "cases.safetensors"), {}
    encoder.vision_tower.patch_embed.register_forward_hook(lambda _, __, out: seen.update(patch_embed=out))
    encoder.vision_tower.register_forward_hook(lambda _, __, out: seen.update(tower_output=out))

    seen["vision_features"] = encoder(cases[f"{case}.pixel_values"], cases[f"{case}.grid_thws"])

    for stage in ("patch_embed", "tower_output", "vision_features"):
        torch.testing.assert_close(seen[stage], cases[f"{case}.{stage}"], atol=3e-5, rtol=0)


def test_norms_use_the_official_epsilons():
    encoder = VisionEncoder(replace(SMALL, projector_ln_eps=3e-4), 24)
    epsilons = {name: module.eps for name, module in encoder.named_modules() if hasattr(module, "eps")}
    assert epsilons.pop("mm_projector.post_norm") == 3e-4
    assert list(epsilons.values()) == [torch.finfo(torch.float32).eps] * 5


@pytest.mark.parametrize("table", [(1, 1), (5, 3), (64, 64)])
def test_positions_are_the_table_resized_to_each_grid(table):
    weight = torch.randn(*table, 6)
    grids = [(1, 2, 2), (2, 4, 10), (1, 64, 64), (1, 512, 2), (1, 5, 3)]
    resized = [F.interpolate(weight.permute(2, 0, 1)[None], grid[1:], mode="bilinear") for grid in grids]
    expected = torch.cat([x[0].flatten(1).T.repeat(grid[0], 1) for x, grid in zip(resized, grids, strict=True)])
    torch.testing.assert_close(resample(weight[None], PatchLayout.of(np.array(grids))), expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize("merge", [(2, 2), (1, 2)])
def test_packed_items_equal_each_alone_in_outputs_and_gradients(merge):
    encoder = VisionEncoder(replace(SMALL, merge_kernel_size=merge, attn_bias=True, linear_bias=True), 24).double()
    pixels = random_patches(GRIDS).double()
    packed = encoder(pixels, GRIDS)
    pieces = pixels.split(GRIDS.prod(1).tolist())
    alone = torch.cat([encoder(piece, grid[None]) for piece, grid in zip(pieces, GRIDS, strict=True)])
    torch.testing.assert_close(packed, alone)
    direction, parameters = torch.randn_like(packed), list(encoder.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(out, parameters, direction) for out in (packed, alone)))


def test_activation_checkpointing_keeps_less_and_changes_nothing():
    encoder, pixels, direction = VisionEncoder(SMALL, 24), random_patches(GRIDS), torch.randn(24)

    def run(checkpointing):
        encoder.activation_checkpointing, kept = checkpointing, []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = (encoder(pixels, GRIDS) @ direction).sum()
        return sum(kept), torch.autograd.grad(loss, list(encoder.parameters()))

    (kept, gradients), (kept_less, same_gradients) = run(False), run(True)
    assert kept_less < kept
    torch.testing.assert_close(same_gradients, gradients, atol=0, rtol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("precision", ["autocast", "weights"])
def test_bfloat16_stays_close_to_float32(precision):
    encoder, pixels = VisionEncoder(SMALL, 24), random_patches(GRIDS)
    expected = encoder(pixels, GRIDS)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        out = (encoder if precision == "autocast" else encoder.bfloat16())(pixels, GRIDS)
    out.sum().backward()
    assert 0 < (out - expected).norm() / expected.norm() < 0.02
    assert all(parameter.grad.isfinite().all() for parameter in encoder.parameters())


def test_the_number_of_operations_does_not_grow_with_the_number_of_images():
    class Counter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    def operations(grids):
        grids = torch.tensor(grids)
        with Counter() as counter:
            encoder(random_patches(grids), grids).sum().backward()
        encoder.zero_grad()
        return counter.calls

    encoder = VisionEncoder(SMALL, 24)
    assert operations([(1, 2, 12), (1, 4, 6), (1, 6, 4), (1, 12, 2)] * 5) == operations([(1, 4, 6)] * 2)


def test_k3_builds_on_the_meta_device_with_the_released_shapes():
    with torch.device("meta"):
        encoder = VisionEncoder(VisionConfig(), 7168)
    block = 2 * 1024 + 4608 * 1024 + 1024 * 1536 + 2 * 4096 * 1024
    tower = 1024 * 3 * 14 * 14 + 64 * 64 * 1024 + 27 * block + 1024
    assert sum(parameter.numel() for parameter in encoder.parameters()) == tower + 4096 * 4096 + 7168 * 4096 + 7168


def test_reset_parameters_fills_every_tensor():
    with torch.device("meta"):
        encoder = VisionEncoder(replace(SMALL, attn_bias=True, patch_embed_proj_bias=True, pos_emb_init_std=0.5), 24)
    for tensor in encoder.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    encoder.reset_parameters()
    assert all(tensor.isfinite().all() for tensor in encoder.state_dict().values())
    assert encoder.vision_tower.patch_embed.pos_emb.weight.std().item() == pytest.approx(0.5, rel=0.1)


def test_no_images_give_no_tokens():
    assert VisionEncoder(SMALL, 24)(torch.empty(0, 3, 14, 14), torch.empty(0, 3, dtype=torch.long)).shape == (0, 24)


@pytest.mark.parametrize(
    ("pixels", "grids", "cause"),
    [
        (torch.zeros(4, 3, 14, 14), [[1, 2, 4]], r"call for \[8, 3, 14, 14\]"),
        (torch.zeros(4, 3, 16, 16), [[1, 2, 2]], "patch_size"),
        (torch.zeros(6, 3, 14, 14), [[1, 2, 3]], "merge_kernel_size"),
        (torch.zeros(20, 3, 14, 14), [[5, 2, 2]], "5 frames"),
        (torch.zeros(4, 3, 14, 14), [1, 2, 2], r"\[items, 3\]"),
        (torch.zeros(4, 3, 14, 14, dtype=torch.uint8), [[1, 2, 2]], "normalize"),
    ],
)
def test_inconsistent_input_names_the_cause(pixels, grids, cause):
    with pytest.raises(ImageError, match=cause):
        VisionEncoder(SMALL, 24)(pixels, torch.tensor(grids))


@pytest.mark.parametrize(
    "setting",
    [
        {"patch_size": 0},
        {"vt_num_hidden_layers": 1.5},
        {"vt_hidden_size": 33},
        {"qkv_hidden_size": 36},
        {"merge_kernel_size": 2},
        {"projector_ln_eps": float("nan")},
        {"attn_bias": "no"},
    ],
)
def test_impossible_settings_name_their_field(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        replace(SMALL, **setting)


def test_the_attention_path_gives_its_reason():
    encoder = VisionEncoder(SMALL, 24)
    assert encoder.attention_path(torch.device("cpu"), torch.bfloat16) == ("sdpa", "the device is cpu")
    assert "half precision" in encoder.attention_path(torch.device("cuda"), torch.float32).reason


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [16, 64, 128])
def test_fused_attention_matches_the_portable_path(head_dim):
    lengths = np.array([4, 4, 24, 176, 176, 192, 1000])
    attend = PackedAttention(lengths, torch.device("cuda"))
    *qkv, direction = torch.randn(4, lengths.sum(), 3, head_dim, device="cuda").bfloat16()

    def run(path, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in qkv]
        out = path(*inputs)
        return out, *torch.autograd.grad(out, inputs, direction.to(dtype))

    for actual, expected in zip(run(attend.varlen, torch.bfloat16), run(attend.sdpa, torch.float64), strict=True):
        assert (actual - expected).norm() / expected.norm() < 0.01


@pytest.mark.gpu
def test_a_gpu_step_takes_fused_attention_and_never_waits_for_the_device():
    encoder, pixels = VisionEncoder(SMALL, 24), random_patches(GRIDS)
    expected = encoder(pixels, GRIDS)
    encoder, pixels = encoder.cuda(), pixels.cuda()
    assert encoder.attention_path(pixels.device, torch.bfloat16).backend == "varlen"
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            out = encoder(pixels, GRIDS)
        out.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (out.cpu() - expected).norm() / expected.norm() < 0.02
