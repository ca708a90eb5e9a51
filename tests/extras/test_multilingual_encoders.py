"""Real encoders with a Unigram tokenizer give the same ids and embeddings converted as in transformers."""

import numpy as np
import pytest
import torch
import transformers

from tests.catalog.checkpoints import AWKWARD_TEXTS

TEXTS = [
    *filter(None, AWKWARD_TEXTS),
    "한국어 문장입니다. नमस्ते दुनिया, مرحبا بالعالم, สวัสดีครับ",
    "\uff26\uff55\uff4c\uff4c width, \ufb01ne ½\u00a0cup, cafe\u0301 [UNUSED_250003]",
]


@pytest.mark.parametrize(
    "name", ["sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "FacebookAI/xlm-roberta-base"]
)
def test_the_embeddings_are_those_of_transformers(engine, real_model, name):
    path, tokenizer = real_model(name), transformers.AutoTokenizer.from_pretrained(name)
    assert path.suffix == ".gguf"
    assert [engine.tokenize(path, text, add_special=True) for text in TEXTS] == tokenizer(TEXTS).input_ids
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        theirs = np.array(
            [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).numpy() for text in TEXTS]
        )
    ours = np.array(engine.embed(path, TEXTS, normalize=False).vectors)
    # XLM-R's vectors all point much the same way, so the error is set against how far they lie from their mean.
    assert (
        np.linalg.norm(ours - theirs, axis=1).max()
        < 0.02 * np.linalg.norm(theirs - theirs.mean(0), axis=1).mean()
    )
