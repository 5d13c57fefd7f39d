"""`k3lab generate`: continue a prompt, or describe a picture."""

import argparse

from k3lab.cli.model_arguments import add_model_argument
from k3lab.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue; it follows the pictures")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture; may be repeated")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message, for a chat model")
    parser.add_argument("--effort", choices=["low", "high", "max"], help="as --chat, and think first")
    parser.add_argument("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, help="default: 0, the likeliest token")
    parser.add_argument("--seed", type=int, default=0, help="for a temperature above 0")
    parser.add_argument("--trust-code", action="store_true", help="import the layer classes that the model names")


def run(args: argparse.Namespace) -> None:
    if not args.prompt and not args.image:
        raise UserError("the prompt is empty: give --prompt TEXT, --image FILE, or both")

    import torch

    from k3lab.datamodules import encode_prompt
    from k3lab.inference import Generator, Sampling
    from k3lab.pretrained import read_pretrained

    sampling = Sampling(args.max_new_tokens, args.temperature, args.seed)
    pretrained = read_pretrained(args.model, args.trust_code)
    tokenizer, processor = pretrained.tokenizer, pretrained.image_processor
    if tokenizer is None:
        raise UserError(f"{args.model} has no tokenizer.json, so text cannot be turned into its tokens")
    prompt = encode_prompt(tokenizer, processor, args.prompt, args.image, args.effort, args.chat)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    generator = Generator(pretrained.build().to(device), tokenizer, processor)
    tokens, shown = [], ""
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        for _, token in generator.stream([prompt], sampling):
            tokens.append(token)
            # A character can span tokens; until its last byte comes, it decodes as U+FFFD.
            text = tokenizer.decode(tokens).rstrip("\ufffd")
            print(text[len(shown) :], end="", flush=True)
            shown = text
    print(tokenizer.decode(tokens)[len(shown) :])
