"""Train GraphSAGE on a graph, with sampled neighbours, whose mean it takes or to which it attends.

    python examples/graph.py FOLDER [--attention]

The folder holds the edges in `adjacency.mtx`, a row for each node in `features.npz`, and the
columns `label` and `split` in `labels.csv`, as for the Cora citation graph.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import jitsparse as js

WIDTH = 64
KEY_WIDTH = 16
NEIGHBOURS = 10


class MeanLayer(torch.nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.of_node = js.SparseLinear(n_in, n_out)
        self.of_neighbours = js.SparseLinear(n_in, n_out, bias=False)

    def forward(self, graph, nodes, features_of):
        """Combine each node with its neighbours: in training, with a few of them."""
        edges = graph.sample(NEIGHBOURS, nodes) if self.training else graph[nodes]
        edges, neighbours = edges.compact_columns()
        own_features = features_of(nodes)
        return self.of_node(own_features) + self.gather(
            edges, own_features, features_of(neighbours)
        )

    def gather(self, edges, own_features, neighbour_features):
        return js.matmul(edges, self.of_neighbours(neighbour_features), reduce="mean")


class AttentionLayer(MeanLayer):
    """Weights each neighbour by how well its key fits the node's query.

    Each edge holds one number only, never a vector of features.
    """

    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.query = js.SparseLinear(n_in, KEY_WIDTH)
        self.key = js.SparseLinear(n_in, KEY_WIDTH)

    def gather(self, edges, own_features, neighbour_features):
        scores = js.sampled_matmul(edges, self.query(own_features), self.key(neighbour_features))
        weights = (scores / KEY_WIDTH**0.5).softmax(1)
        return js.matmul(weights, self.of_neighbours(neighbour_features))


class GraphSAGE(torch.nn.Module):
    def __init__(self, graph, features, n_classes, layer_class):
        super().__init__()
        self.graph = graph
        self.features = features
        self.first = layer_class(features.shape[1], WIDTH)
        self.second = layer_class(WIDTH, n_classes)

    def hidden(self, nodes):
        out = self.first(self.graph, nodes, lambda rows: self.features[rows])
        return functional.dropout(out.relu(), 0.5, self.training)

    def forward(self, nodes):
        return self.second(self.graph, nodes, self.hidden)


def main(folder, layer_class):
    features = js.load(Path(folder, "features.npz")).fields[0].float()
    features = features / features.sum(1, keepdim=True)
    # An edge list: the numbers of two nodes, counted from 1, on each line below the header.
    edges = np.loadtxt(Path(folder, "adjacency.mtx"), np.int64, "%", usecols=(0, 1))[1:] - 1
    graph = js.CSRMatrix.from_coo(*edges.T, shape=[features.shape[0]] * 2)
    graph = (graph + graph.T).sign()
    table = np.genfromtxt(Path(folder, "labels.csv"), None, delimiter=",", names=True)
    labels = torch.tensor(table["label"].tolist())
    train = torch.tensor(np.flatnonzero(table["split"] == "train"))
    test = torch.tensor(np.flatnonzero(table["split"] == "test"))

    torch.manual_seed(0)
    model = GraphSAGE(graph, features, int(labels.max()) + 1, layer_class)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4, fused=True)
    for _ in range(100):
        for (nodes,) in js.SparseLoader(js.SparseDataset(train), 70, shuffle=True):
            optimizer.zero_grad()
            functional.cross_entropy(model(nodes), labels[nodes]).backward()
            optimizer.step()

    model.eval()
    with torch.no_grad():
        guesses = model(test).argmax(1)
    print(f"accuracy: {(guesses == labels[test]).float().mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--attention", action="store_true")
    options = parser.parse_args()
    main(options.folder, AttentionLayer if options.attention else MeanLayer)
