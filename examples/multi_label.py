"""Learn several tags for each document from sampled negatives, and rank all tags for new ones.

    python examples/multi_label.py bibtex.txt

The file is in the format of the Extreme Classification Repository. Its last fifth is held out. A
step scores only each document's own tags and a few random ones, so its cost does not depend on how
many tags there are.
"""

import sys

import torch

import jitsparse as js

BATCHES = {"batch_size": 64, "layout": "matrix", "dtype": torch.float32}
WIDTH = 256
N_NEGATIVES = 32  # for each document
EPOCHS = 20


def with_negatives(tags):
    """Return a matrix that stores each row's tags, and some random others."""
    n_rows, n_tags = tags.shape
    drawn = torch.randint(n_tags, (n_rows, N_NEGATIVES))
    return tags + js.CSRMatrix.from_coo(torch.arange(n_rows)[:, None], drawn, shape=tags.shape)


def train(encoder, head, documents):
    parameters = [*encoder.parameters(), *head.parameters()]
    optimizer = js.SparseAdam(parameters, 0.001, weight_decay=0.1)
    for _ in range(EPOCHS):
        for words, tags in js.SparseLoader(documents, shuffle=True, **BATCHES):
            optimizer.zero_grad()
            scores = js.sampled_matmul(
                with_negatives(tags), encoder(words), head.weight, bias=head.bias, sparse_grad=True
            )
            js.losses.cross_entropy(scores, tags).backward()
            js.clip_grad_norm_(parameters, 1)
            optimizer.step()


@torch.no_grad()
def precision(encoder, head, documents, k):
    """Return the share of each document's `k` best tags that are right."""
    hits = 0
    for words, tags in js.SparseLoader(documents, **BATCHES):
        best = js.matmul_topk(encoder(words), head.weight.T, k, bias=head.bias)
        predicted = js.CSRMatrix.from_topk(best, tags.shape[1])
        hits += tags[predicted.row_indices(), predicted.indices].sum()
    return hits / (k * len(documents))


def main(path):
    documents = js.load(path)
    split = len(documents) * 4 // 5
    n_words, n_tags = (field.shape[1] for field in documents.fields)

    torch.manual_seed(0)
    encoder = torch.nn.Sequential(js.SparseLinear(n_words, WIDTH), torch.nn.Dropout(0.7))
    head = torch.nn.Linear(WIDTH, n_tags)
    train(encoder, head, documents.select(slice(split)))
    held_out = documents.select(slice(split, None))
    for k in 1, 5:
        print(f"precision at {k}: {precision(encoder.eval(), head, held_out, k):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
