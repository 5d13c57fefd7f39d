"""BLEU, ROUGE-L and CIDEr-D, from the COCO caption benchmark's own scorers."""

import re
from collections.abc import Sequence

# COCO splits captions with Stanford's PTB tokenizer, a Java program, and then drops the punctuation. These are the
# rules of it that captions meet: "don't" is "do n't", "dog's" is "dog 's", and "t-shirt" and "1,000" stay whole.
_WORD = re.compile(r"\w+(?=n't\b)|n't\b|(?<=[\w ])'(?:s|d|m|re|ve|ll)\b|\w+(?:[-/]\w+|(?<=\d)[.,:]\d+)*|[#$%&+=@]")


def words(caption: str) -> str:
    return " ".join(_WORD.findall(caption.lower().replace("’", "'")))


def coco_metrics(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """On the scorers' scale, which papers multiply by 100."""
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    written = {index: [words(caption)] for index, caption in enumerate(captions)}
    wanted = {index: [words(text) for text in texts] for index, texts in enumerate(references)}
    if not any(any(texts) for texts in wanted.values()):  # CIDEr's weights would be undefined.
        return {}
    bleu, _ = Bleu(4).compute_score(wanted, written, verbose=0)
    return {
        "bleu_1": float(bleu[0]),
        "bleu_4": float(bleu[3]),
        "rouge_l": float(Rouge().compute_score(wanted, written)[0]),
        "cider": float(Cider().compute_score(wanted, written)[0]),
    }
