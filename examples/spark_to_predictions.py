"""From Spark's Parquet, to a model trained on several ranks, to a file of predictions.

    torchrun --nproc-per-node 2 examples/spark_to_predictions.py spark_banking77 results

The folder needs a column of vectors named `features`, and one of strings named `category`. Every
fifth row is held out, and scored.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional as F

import jitsparse as js

BATCH_SIZE = 128
EPOCHS = 10
LEARNING_RATE = 0.05


def train(texts):
    loader = js.SparseLoader(
        texts, BATCH_SIZE, shuffle=True, layout="matrix", dtype=torch.float32, distributed=True
    )
    layer = js.SparseLinear(texts.fields["features"].shape[1], len(texts.categories["category"]))
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            logits = model(F.normalize(batch["features"]))
            F.cross_entropy(logits, batch["category"]).backward()
            optimizer.step()
    return layer


@torch.no_grad()
def predictions(model, texts):
    """Yield each batch's predicted categories, with their probabilities."""
    for batch in js.SparseLoader(texts, 1024, layout="matrix", dtype=torch.float32):
        best = model(F.normalize(batch["features"])).softmax(1).max(1)
        yield {"predicted": best.indices, "probability": best.values}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parquet", type=Path)
    parser.add_argument("output", type=Path, help="a folder that all ranks can read")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(0)

    packed = options.output / "texts.npz"
    if dist.get_rank() == 0:
        options.output.mkdir(exist_ok=True)
        fields = ["features", "category"]
        js.convert(options.parquet, packed, fields=fields, packed=True, force=True)
    dist.barrier()
    texts = js.load(packed)
    is_held_out = np.arange(len(texts)) % 5 == 0
    model = train(texts.select(~is_held_out))

    if dist.get_rank() == 0:
        held_out = texts.select(is_held_out)
        js.save(predictions(model, held_out), options.output / "predictions.npz")
        scored = held_out.with_fields(js.load(options.output / "predictions.npz"))
        is_right = scored.fields["predicted"] == scored.fields["category"]
        print(f"accuracy {is_right.float().mean():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
