"""Train with DistributedDataParallel, and go on from a checkpoint if there is one.

    torchrun --nproc-per-node 2 examples/distributed_training.py data.npz checkpoint.pt

The data needs labels from 0. The ranks of one machine share one mapping of an `.npz` that
`jitsparse convert` wrote.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

import jitsparse as js


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=100, help="stop after this many in all")
    options = parser.parse_args()
    dist.init_process_group("gloo")

    dataset = js.load(options.data)
    matrix, labels = dataset.fields
    loader = js.SparseLoader(
        dataset, 256, shuffle=True, dtype=torch.float32, distributed=True, seed=0
    )
    torch.manual_seed(0)
    layer = js.SparseLinear(matrix.shape[1], int(labels.max()) + 1)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=True)

    parts = {"model": layer, "optimizer": optimizer, "loader": loader}
    step = 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    while step < options.steps:
        for x, y in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            step += 1
            if step == options.steps:
                print(f"rank {dist.get_rank()}, step {step}: loss {loss.item():.4f}")
                break

    if dist.get_rank() == 0:  # one loader state serves all ranks
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save(states | {"step": step}, options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
