"""Learn several tags for each document, and rank them for new ones.

    python examples/multi_label.py bibtex.txt

The file is in the format of the Extreme Classification Repository. Its last fifth is held out.
"""

import sys

import torch

import jitsparse as js

BATCHES = {"batch_size": 64, "layout": "matrix", "dtype": torch.float32}


def main(path):
    documents = js.load(path)
    split = len(documents) * 4 // 5
    train, test = documents.select(slice(split)), documents.select(slice(split, None))
    n_words, n_tags = (field.shape[1] for field in documents.fields)

    torch.manual_seed(0)
    model = js.SparseLinear(n_words, n_tags)
    optimizer = js.SparseAdam(model.parameters(), 0.005, weight_decay=0.1)
    for _ in range(20):
        for words, tags in js.SparseLoader(train, shuffle=True, **BATCHES):
            optimizer.zero_grad()
            js.losses.cross_entropy(model(words), tags).backward()
            js.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()

    hits = 0
    with torch.no_grad():
        for words, tags in js.SparseLoader(test, **BATCHES):
            _, best = js.topk(model(words), 1)
            hits += tags[torch.arange(len(best)), best[:, 0]].sum()
    print(f"precision at 1: {hits / len(test):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
