"""The host's share of a GPU step, without a GPU.

Every tensor claims to be on a GPU, so jitsparse takes its CUDA branches, and launches do nothing.
The tensors are so small that torch's operations, which run on the CPU, cost only their dispatch.
What CuPy and the driver add to a launch is not counted, and nor is what the driver adds to torch's.
"""

import contextlib
import functools
import sys
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import jitsparse as js
from benchmarks import losses, training, workloads
from benchmarks.harness import OURS, no_check, race
from jitsparse._runtime import backends, cuda, memory

ORIGINALS = {"choose_backend": backends.choose_backend, "backend_of": backends.backend_of}


@contextlib.contextmanager
def launches_that_do_nothing():
    def choose(device, cpu, portable, cuda=None):
        return cuda or portable

    def zeros_on(device, shape, dtype, advice=""):  # garbage could be slow to compute with
        return torch.zeros(shape, dtype=dtype)

    def do_nothing(*arguments):
        pass

    def quiet_alarm():
        return np.zeros(1, np.int32), 0

    stand_ins = {"choose_backend": choose, "backend_of": lambda device: backends.CUDA}
    with contextlib.ExitStack() as patches:
        ours = [module for name, module in sys.modules.items() if name.startswith("jitsparse")]
        for module in ours:
            for name, stand_in in stand_ins.items():
                if vars(module).get(name) is ORIGINALS[name]:
                    patches.enter_context(mock.patch.object(module, name, stand_in))
        patches.enter_context(mock.patch.object(cuda, "run", do_nothing))
        patches.enter_context(mock.patch.object(cuda, "_alarm", functools.cache(quiet_alarm)))
        patches.enter_context(mock.patch.object(memory, "empty_on", zeros_on))
        patches.enter_context(mock.patch.object(Tensor, "is_cpu", False))
        patches.enter_context(mock.patch.object(Tensor, "is_cuda", True))
        patches.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # some of torch's operations wake all threads for any size
        yield


def run(options):
    steps = {"a VAE's step": _vae_steps(), "a step on hashed text": _hashed_text_steps()}
    for (case, calls), most in zip(steps.items(), (1 / 0.85, 1.3), strict=True):
        # Nothing is computed, so there is nothing to compare: tests/ops/test_cuda.py does that.
        with launches_that_do_nothing():
            result = race(
                options, "host", case, calls, {"torch": 1 / most}, rounds=21, check=no_check
            )
        yield result


def _vae_steps():
    source = workloads.whole_counts(workloads.even_rows(2, 31, 2))  # as dense as *counts*
    noise = torch.randn(2, 10)

    def stepper(loss, new_batch):
        model = losses.VAE(31, loss)
        optimizer = torch.optim.Adam(model.parameters(), 0.0, fused=True)

        def step():
            optimizer.zero_grad()
            model(new_batch(), noise).backward()
            optimizer.step()

        return step

    dense = torch.from_numpy(source.toarray())
    return {  # each step gets a new batch, of which nothing is remembered
        OURS: stepper(js.losses.negative_binomial_nll_loss, js.as_csr(source).clone),
        "torch": stepper(losses.negative_binomial, dense.clone),
    }


def _hashed_text_steps():
    source = workloads.even_rows(2, 16, 2)
    labels = torch.arange(2)
    matrix = js.as_csr(source)
    ours = training.Training(None, js.SparseEmbeddingBag(16, training.WIDTH), training.sparse_adam)
    theirs = training.Training(None, training.TorchBag(16, sparse=True), training.torch_adams)
    tensor = matrix.to_torch()
    return {OURS: lambda: ours.step(matrix, labels), "torch": lambda: theirs.step(tensor, labels)}
