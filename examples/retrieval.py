"""Find each test query's nearest training texts by TF-IDF, and take the intent of the nearest.

    python examples/retrieval.py FOLDER

The folder holds `train.csv` and `test.csv` with the columns `text` and `category`, as for
banking77. The search is timed against sparse_dot_topn, a library made for this one job.
"""

import csv
import sys
import timeit
from pathlib import Path

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sparse_dot_topn import sp_matmul_topn

import jitsparse as js

TOP = 10


def read_split(path):
    """Return the texts of a file, and their intents."""
    with open(path, encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    return [row["text"] for row in records], np.array([row["category"] for row in records])


def tfidf(train_texts, test_texts):
    vectorizer = TfidfVectorizer(dtype=np.float32)
    return vectorizer.fit_transform(train_texts), vectorizer.transform(test_texts)


def milliseconds(call):
    return 1e3 * min(timeit.repeat(call, number=1, repeat=5))


def main(folder):
    train_texts, train_intents = read_split(Path(folder, "train.csv"))
    test_texts, test_intents = read_split(Path(folder, "test.csv"))
    documents, queries = tfidf(train_texts, test_texts)
    index = documents.T.tocsr()  # a row for each word, which lists the texts that have it

    nearest = js.matmul_topk(queries, index, TOP).indices.numpy()
    is_found = nearest >= 0  # a query may share words with fewer than TOP texts
    is_right = is_found & (train_intents[nearest] == test_intents[:, None])
    print(f"accuracy: {is_right[:, 0].mean():.3f}")
    print(f"queries with their intent among the nearest {TOP}: {is_right.any(1).mean():.3f}")

    threads = torch.get_num_threads()
    ours = milliseconds(lambda: js.matmul_topk(queries, index, TOP))
    theirs = milliseconds(lambda: sp_matmul_topn(queries, index, TOP, sort=True, n_threads=threads))
    print(f"jitsparse: {ours:.1f} ms; sparse_dot_topn: {theirs:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
