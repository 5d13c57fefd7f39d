from types import SimpleNamespace

import pytest
import torch
from torch import nn

from k3lab.datamodules import Encoded
from k3lab.errors import UserError
from k3lab.inference import Generator, Sampling
from k3lab.model import Plugin
from k3lab.vision import ImageProcessor
from tests.model.helpers import PLACEHOLDER, VISION, toy_model

PROMPTS = [
    Encoded([1, 2, 3], None, None),
    Encoded([4, PLACEHOLDER, 5], torch.arange(4 * 3 * 14 * 14).view(4, 3, 14, 14).byte(), torch.tensor([[1, 2, 2]])),
    Encoded([9], None, None),
]


class PreviousToken(nn.Module):
    """A mixer with no cache."""

    def __init__(self, config):
        super().__init__()

    def forward(self, x, context):
        return x.roll(1, 0) * (context.documents.positions > 0)[:, None]


def generator_for(model, stop_ids=()):
    return Generator(model, SimpleNamespace(vocab_size=PLACEHOLDER, stop_ids=stop_ids), ImageProcessor())


def greedy_by_full_passes(model, prompt, count):
    ids = list(prompt.ids)
    pixels = None if prompt.patches is None else ImageProcessor().normalize(prompt.patches)
    for _ in range(count):
        ids.append(model(torch.tensor([ids]), pixels, prompt.grid_thws).logits[0, -1, :PLACEHOLDER].argmax().item())
    return ids[len(prompt.ids) :]


@pytest.mark.parametrize("second_mixer", ["mla", Plugin("tests.inference.test_generator.PreviousToken")], ids=str)
def test_a_batch_generates_what_full_passes_give_each_prompt_alone(second_mixer):
    model = toy_model(vision_config=VISION, layer_pattern=("kda", second_mixer)).eval()
    assert model.supports_cache == (second_mixer == "mla")
    expected = [greedy_by_full_passes(model, prompt, 8) for prompt in PROMPTS]
    stop = expected[0][2]
    expected = [reply[: reply.index(stop)] if stop in reply else reply for reply in expected]
    assert len({len(reply) for reply in expected}) > 1
    assert generator_for(model, (stop,)).generate(PROMPTS, Sampling(max_new_tokens=8)) == expected


def test_a_seed_fixes_the_samples():
    generator = generator_for(toy_model().eval())
    first, again, other = (generator.generate(PROMPTS[:1], Sampling(10, 1.0, seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_no_prompts_get_no_replies():
    assert generator_for(toy_model()).generate([]) == []


def test_a_request_past_the_context_is_refused():
    with pytest.raises(UserError, match="3 prompt tokens and 8 new ones exceed the model's limit of 10"):
        generator_for(toy_model(max_position_embeddings=10)).generate(PROMPTS[:1], Sampling(8))
