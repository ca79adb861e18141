"""Launches of the kernels that unrank, rank and write combinations."""

from pathlib import Path

import torch
from torch import Tensor

from jitsparse._ops.combinations.cpu import ADVICE
from jitsparse._ops.combinations.space import Space
from jitsparse._runtime import cuda, memory
from jitsparse._runtime.interop import SIGNED, to_torch

kernels = cuda.Kernels(Path(__file__).with_name("kernels.cu"))


def _describe(space: Space, device: torch.device) -> tuple:
    table = cuda.upload(to_torch(space.table), device)
    return table, table.shape[1], space.r, space.step, space.slack


def write(items: Tensor, space: Space, start: int, shape: tuple[int, ...], outer: int) -> Tensor:
    out = memory.empty_on(items.device, shape, items.dtype, ADVICE)
    words, target = (x.view(SIGNED[min(items.itemsize, 8)]) for x in (items, out))
    size = words.numel() // (outer * space.n)
    threads = target.numel() // space.r
    sizes = space.n, size, threads // (outer * size), threads, space.size - 1 - start
    kernels.launch("write_rows", threads, *_describe(space, out.device), words, *sizes, target)
    return out


def unrank(ranks: Tensor, space: Space) -> Tensor:
    count, out = len(ranks), memory.empty_on(ranks.device, (len(ranks), space.r), torch.int64)
    kernels.launch("unrank", count, *_describe(space, out.device), ranks, count, space.size, out)
    return out


def rank(indices: Tensor, space: Space) -> Tensor:
    count, out = len(indices), indices.new_empty(len(indices))
    kernels.launch("rank", count, *_describe(space, out.device), indices, count, space.size, out)
    return out
