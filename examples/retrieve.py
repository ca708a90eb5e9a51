"""Finds the line of a file that best answers a question: embeddings make a shortlist, and a reranker orders it.

python examples/retrieve.py notes.txt "Where do penguins live?" [EMBEDDER RERANKER]
"""

import sys
from pathlib import Path

import numpy as np

import corral

SHORTLIST = 20


def main(
    file: str,
    question: str,
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
    reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2",
) -> None:
    passages = [line for line in Path(file).read_text(encoding="utf-8").splitlines() if line.strip()]
    with corral.Engine() as engine:
        # For a model that has prompts for them, add input_type="document" and input_type="query".
        index = np.array(engine.embed(embedder, passages).vectors)
        similarities = index @ engine.embed(embedder, question).vectors[0]  # The vectors have unit length.
        shortlist = [passages[at] for at in np.argsort(-similarities)[:SHORTLIST]]
        best = engine.rerank(reranker, question, shortlist).results[0]
    print(shortlist[best.index])


if __name__ == "__main__":
    main(*sys.argv[1:])
