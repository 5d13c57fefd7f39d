import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from k3lab.checkpoints import KEY, describe_model
from k3lab.model import ModelConfig
from k3lab.vision import ImageError, ImageProcessor
from k3lab.vision.background import Background
from tests.vision.helpers import encoded, noise


def seen(processor, image):
    return np.asarray(processor.to_image(*processor.patchify(image)))


def test_paths_bytes_and_images_match_the_official_processor(golden):
    processor, cases = ImageProcessor.from_pretrained(golden), load_file(golden / "cases.safetensors")
    path = golden / "image.png"
    assert processor == ImageProcessor()
    for source in (path, str(path), path.read_bytes(), Image.open(path)):
        pixel_values, grid_thws = processor([source])
        torch.testing.assert_close(pixel_values, cases["preprocess.pixel_values"], atol=1e-5, rtol=0)
        assert grid_thws.tolist() == cases["preprocess.grid_thws"].tolist()


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((1, 1), (1, 2, 2)),
        ((28, 29), (1, 4, 2)),
        ((3584, 3584), (1, 256, 256)),
        ((7168, 7168), (1, 256, 256)),
        ((4000, 3500), (1, 240, 274)),
        ((100_000, 1), (1, 2, 512)),
        ((3, 20_000), (1, 512, 2)),
    ],
)
def test_grids_follow_the_official_limits(size, grid):
    assert ImageProcessor().grid(*size) == grid


@pytest.mark.parametrize("size", [(1, 1), (27, 57), (300, 200), (5000, 2), (1, 3000)])
def test_the_grid_is_known_without_decoding(size):
    processor = ImageProcessor(in_patch_limit=24, patch_limit_on_one_side=8)
    patches, grid = processor.patchify(noise(*size))
    assert grid == processor.grid(*size)
    assert len(patches) == 4 * processor.num_tokens(grid)


def test_a_large_image_shrinks_bicubically_then_blends_then_pads_with_black():
    image = noise(280, 140, channels=4)
    small = np.asarray(image.resize((140, 70), Image.Resampling.BICUBIC))
    rows, columns = np.mgrid[:70, :140]
    board = np.where((rows // 8 + columns // 8) % 2, 180, 255).astype(np.uint8)[..., None]
    alpha = small[..., 3:].astype(np.float32) / 255
    expected = np.zeros((84, 140, 3), np.uint8)
    expected[:70] = alpha * small[..., :3] + (1 - alpha) * board
    np.testing.assert_array_equal(seen(ImageProcessor(in_patch_limit=50), image), expected)


@pytest.mark.parametrize(
    ("background", "corners"),
    [
        (Background(), [255, 180]),
        (Background("chessboard", 5, False, 240, 100), [100, 240]),
        (Background("white"), [255, 255]),
        (Background("black"), [0, 0]),
        (None, [9, 9]),
    ],
)
def test_transparency_shows_the_background(background, corners):
    pixels = seen(ImageProcessor(background=background), Image.new("RGBA", (28, 28), (9, 9, 9, 0)))
    assert pixels[0, [0, 8], 0].tolist() == corners


def test_blending_before_the_resize_shrinks_the_chessboard_too():
    clear = Image.new("RGBA", (56, 56))
    before, after = (ImageProcessor(in_patch_limit=4, background_stage=f"{x}_resize") for x in ("before", "after"))
    assert seen(before, clear)[2, 6, 0] < 190
    assert seen(after, clear)[2, 6, 0] == 255


def test_each_channel_has_its_own_mean_and_deviation():
    processor = ImageProcessor(mean=(0.1, 0.2, 0.3), std=(0.5, 0.25, 2.0))
    pixel_values, _ = processor([Image.new("RGB", (28, 28), (255, 0, 51))])
    torch.testing.assert_close(pixel_values[0, :, 0, 0], torch.tensor([1.8, -0.8, -0.05]))


def test_a_clip_is_its_frames_in_order():
    processor, frames = ImageProcessor(), [noise(56, 28, seed=seed) for seed in range(3)]
    pixel_values, grid_thws = processor([frames, encoded(frames[0])])
    assert grid_thws.tolist() == [[3, 2, 4], [1, 2, 4]]
    assert torch.equal(pixel_values, processor([*frames, frames[0]])[0])
    np.testing.assert_array_equal(seen(processor, frames), np.hstack(frames))
    assert ImageProcessor(in_patch_limit_each_frame=4).grid(56, 56, frames=2) == (2, 2, 2)


@pytest.mark.parametrize(
    ("frames", "cause"), [([], "not 0"), ([noise(8, 8)] * 5, "not 5"), ([noise(8, 8), noise(9, 8)], "one size")]
)
def test_impossible_clips_are_refused(frames, cause):
    with pytest.raises(ImageError, match=cause):
        ImageProcessor().patchify(frames)


@pytest.mark.parametrize("background", [None, Background("gray")])
def test_settings_survive_saving_and_are_found_from_a_checkpoint(tmp_path, background):
    processor = ImageProcessor(8, 1, 100, 20, (0.1, 0.2, 0.3), (1, 2, 3), background, "before_resize", 50, 2.0, 2)
    processor.save_pretrained(tmp_path)
    checkpoint = tmp_path / "elsewhere" / "last.ckpt"
    ImageProcessor().save_pretrained(checkpoint.parent)  # Another model's, which happens to lie beside it.
    torch.save({KEY: describe_model(ModelConfig(), None, processor)}, checkpoint)
    assert ImageProcessor.from_pretrained(tmp_path) == ImageProcessor.from_pretrained(checkpoint) == processor


def test_saved_settings_include_the_official_file(golden):
    official = json.loads((golden / "preprocessor_config.json").read_text())["media_proc_cfg"]
    assert official.items() <= ImageProcessor().to_dict()["media_proc_cfg"].items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"media_proc_cfg": {"fixed_output_tokens": 64}}', "fixed_output_tokens is 64"),
        ('{"media_proc_cfg": {"crop": true}}', "unknown setting crop"),
        ('{"media_proc_cfg": {"patch_size": "14"}}', "patch_size"),
        ('{"media_proc_cfg": {"image_std": [1, 0, 1]}}', "std"),
        ('{"media_proc_cfg": {"transparent_bg_config": {"pattern": "dots"}}}', "dots"),
        ('{"size": 224}', "media_proc_cfg is missing"),
        ("{", "preprocessor_config.json: Expecting"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, text, cause):
    (tmp_path / "preprocessor_config.json").write_text(text)
    with pytest.raises(ImageError, match=cause):
        ImageProcessor.from_pretrained(tmp_path)
