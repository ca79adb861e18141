"""Classify texts from their hashed words and word pairs, with no vocabulary.

    python examples/text_classification.py train.csv test.csv

Each file has a header, then a text and its label on every line, as the BANKING77 data set does.
"""

import csv
import sys

import torch
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import LabelEncoder

import jitsparse as js

COLUMNS = 2**20
WIDTH = 64
BATCHES = {"batch_size": 256, "layout": "matrix", "dtype": torch.float32}


def read(path):
    """Return the texts in a file, and their labels."""
    with open(path, newline="", encoding="utf-8") as file:
        _, *records = csv.reader(file)
    return [text for text, _ in records], [label for _, label in records]


def main(train_path, test_path):
    texts, labels = read(train_path)
    test_texts, test_labels = read(test_path)
    hashing = HashingVectorizer(n_features=COLUMNS, ngram_range=(1, 2))
    codes = LabelEncoder()
    train = js.SparseDataset(hashing.transform(texts), codes.fit_transform(labels))
    test = js.SparseDataset(hashing.transform(test_texts), codes.transform(test_labels))

    torch.manual_seed(0)
    words = js.SparseEmbeddingBag(COLUMNS, WIDTH)
    torch.nn.init.zeros_(words.weight)  # so that a word which training never saw counts for nothing
    model = torch.nn.Sequential(
        words, torch.nn.Dropout(0.5), torch.nn.Linear(WIDTH, len(codes.classes_))
    )
    optimizer = js.SparseAdam(model.parameters(), 0.01)
    loader = js.SparseLoader(train, shuffle=True, **BATCHES)
    for _ in range(8):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    model.eval()
    with torch.no_grad():
        batches = js.SparseLoader(test, **BATCHES)
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in batches)
    print(f"test accuracy: {right / len(test):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
