import io
import json

import pytest
from PIL import Image

from k3lab.datamodules.shards import ShardWriter
from tests.runs.helpers import VISION, fit, write_recipe

COLOURS = ("red", "green", "blue")


def png(colour, size=(28, 28)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A run that validated on pictures and on text. Tests only read it."""
    data = tmp_path_factory.mktemp("evaluation")
    recipe = write_recipe(data)
    with ShardWriter(data, "held-out") as writer:
        for index, colour in enumerate([*COLOURS, "yellow"]):
            keywords = json.dumps({"keywords": [colour]}).encode()
            writer.write(f"{index}", {"png": png(colour), "txt": colour.encode(), "json": keywords})
    settings = [
        *(VISION, "model.vocab_size=300", "optim.lr=0.03", "trainer.max_steps=30", "trainer.val_check_interval=30"),
        f"data.train={{pictures: {{shards: {data}/pictures-*.tar, weight: 6}}, text: {data}/long-*.tar}}",
        f"data.val={{pictures: {data}/held-out-*.tar, text: {data}/long-*.tar}}",
        "callbacks.captions={class_path: k3lab.callbacks.SampleCaptions, init_args: {max_new_tokens: 64}}",
    ]
    assert fit(recipe, data / "run", *settings) == 0
    return data / "run"
