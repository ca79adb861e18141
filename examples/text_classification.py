"""Classify texts from their TF-IDF vectors.

    python examples/text_classification.py train.csv test.csv

Each file has a header, then a text and its label on every line, as the BANKING77 data set does.
"""

import csv
import sys

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import LabelEncoder

import jitsparse as js


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return zip(*list(csv.reader(file))[1:], strict=True)


def main(train_path, test_path):
    (texts, labels), (test_texts, test_labels) = read(train_path), read(test_path)
    tfidf, codes = TfidfVectorizer(), LabelEncoder()
    train = js.SparseDataset(tfidf.fit_transform(texts), codes.fit_transform(labels))
    test = js.SparseDataset(tfidf.transform(test_texts), codes.transform(test_labels))

    torch.manual_seed(0)
    model = js.SparseLinear(len(tfidf.vocabulary_), len(codes.classes_))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    loader = js.SparseLoader(train, batch_size=256, shuffle=True, dtype=torch.float32)
    for _ in range(6):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    with torch.no_grad():
        batches = js.SparseLoader(test, batch_size=1024, dtype=torch.float32)
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in batches)
    print(f"test accuracy: {right / len(test):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
