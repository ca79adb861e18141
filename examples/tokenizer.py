"""Tokenize a string field once a batch, beside sparse features. Downloads BERT's vocabulary.

python examples/tokenizer.py
"""

from sklearn.feature_extraction.text import TfidfVectorizer
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import jitsparse as js

TEXTS = ["My card has not arrived.", "How do I change my PIN?", "Why was I charged twice?", "Hello"]


class Tokenize:
    """A class instead of a lambda, so that spawned workers can unpickle it."""

    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def __call__(self, batch):
        return batch | {"tokens": self.tokenizer(batch["text"], padding=True, return_tensors="pt")}


def main():
    dataset = js.SparseDataset({"tfidf": TfidfVectorizer().fit_transform(TEXTS), "text": TEXTS})
    tokenize = Tokenize("google-bert/bert-base-cased")
    collate = js.SparseCollate("csr", transform=tokenize, device="cpu")
    for batch in DataLoader(dataset, batch_size=2, collate_fn=collate):
        ids = batch["tokens"].input_ids
        print(f"TF-IDF {tuple(batch['tfidf'].shape)}, token ids {tuple(ids.shape)}")
        print(*tokenize.tokenizer.batch_decode(ids), sep="\n")


if __name__ == "__main__":
    main()
