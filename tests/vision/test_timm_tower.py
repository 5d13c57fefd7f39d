import pytest
import timm
import torch
from PIL import Image

from k3lab.vision import ImageError, ImageProcessor, VisionConfig, VisionEncoder
from tests.vision.helpers import GRIDS, noise, random_patches

CONVNET, VIT = "test_resnet.r160_in1k", "test_vit.r160_in1k"
FAMILIES = [
    CONVNET,
    VIT,
    "test_convnext.r160_in1k",
    "test_efficientnet.r160_in1k",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("swin_tiny_patch4_window7_224", "eva02_tiny_patch14_224", "vit_base_patch32_siglip_256")
    ),
]


def build(name):
    return VisionEncoder(VisionConfig(timm_encoder=name), 24)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_smallest_image_reaches_every_parameter(name):
    encoder, grids = build(name), torch.tensor([(1, 2, 2)])
    encoder.activation_checkpointing = True
    with torch.autocast("cpu", torch.bfloat16, enabled=name in (CONVNET, VIT)):
        out = encoder(random_patches(grids), grids)
    out.sum().backward()
    assert out.shape == (1, 24)
    assert [key for key, parameter in encoder.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("name", FAMILIES)
def test_a_checkpoint_fills_a_model_built_on_the_meta_device(name):
    encoder, grids = build(name), GRIDS[:1]
    with torch.device("meta"):
        reloaded = build(name)
    reloaded.load_state_dict(encoder.state_dict(), assign=True)
    pixels = random_patches(grids)
    torch.testing.assert_close(reloaded.eval()(pixels, grids), encoder.eval()(pixels, grids))


@pytest.mark.parametrize("name", [CONVNET, VIT])
def test_packed_items_equal_each_alone_even_while_training(name):
    encoder, pixels = build(name).train(), random_patches(GRIDS)
    pieces = pixels.split(GRIDS.prod(1).tolist())
    alone = torch.cat([encoder(piece, grid[None]) for piece, grid in zip(pieces, GRIDS, strict=True)])
    assert len(alone) == GRIDS[:, 1:].prod(1).sum() // 4
    torch.testing.assert_close(encoder(pixels, GRIDS), alone, atol=1e-4, rtol=0)


def test_the_backbone_sees_what_its_own_transform_gives():
    encoder, image = build("resnet18.a1_in1k"), noise(8, 8).resize((448, 448), Image.Resampling.BICUBIC)
    backbone, seen = encoder.vision_tower.backbone, []
    backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    encoder(*ImageProcessor()([image]))
    settings = {**timm.data.resolve_model_data_config(backbone), "crop_pct": 1.0, "interpolation": "bilinear"}
    torch.testing.assert_close(seen[0], timm.data.create_transform(**settings)(image), atol=0.02, rtol=0)


def test_weights_are_fetched_only_on_request(monkeypatch):
    requests = []

    def fetch(model, *args, **kwargs):
        requests.append(model)
        torch.nn.init.constant_(model.conv1[0].weight, 0.25)

    monkeypatch.setattr("timm.models._builder.load_pretrained", fetch)
    encoder = build(f"timm/{CONVNET}")
    assert not requests
    encoder.load_pretrained()
    assert (encoder.vision_tower.backbone.conv1[0].weight == 0.25).all()


def test_a_failed_download_names_the_model(monkeypatch):
    def fetch(*args, **kwargs):
        raise ConnectionError("no network")

    monkeypatch.setattr("timm.models._builder.load_pretrained", fetch)
    with pytest.raises(ImageError, match=f"{VIT}: no network"):
        build(VIT).load_pretrained()


@pytest.mark.parametrize("name", ["resnet18.a1_in2k", "resent18", "hf-hub:someone/resnet18"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(ValueError, match=r"timm_encoder: .* is not a model of timm .*resnet18"):
        VisionConfig(timm_encoder=name)
