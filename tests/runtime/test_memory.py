"""Recycling the memory of dropped results."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import jitsparse as js
from jitsparse._runtime import memory
from tests.support import needs_posix, random_csr, run_code

MB = 1 << 20


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    monkeypatch.setattr(memory, "pool", memory._Pool())
    return memory.pool


def idle(pool):
    return sum(map(len, pool.idle.values())) // MB


def block(megabytes):
    return memory.empty((megabytes * MB,), torch.uint8)


CALLS = {
    "unique": lambda: js.unique(torch.arange(300_000) % 7, return_inverse=True)[1],
    "combinations": lambda: js.combinations(torch.arange(600)),
    "matmul": lambda: js.matmul(random_csr(0, 3000), torch.ones(60, 400)),
}
HOLDERS = {
    "a slice": lambda x: x[1:],
    "NumPy": lambda x: x.numpy(),
    "DLPack": lambda x: x.__dlpack__(),
    "a storage": lambda x: x.untyped_storage(),
    "a buffer": lambda x: pickle.PickleBuffer(x.numpy()),
    "autograd": lambda x: x * torch.ones((), requires_grad=True),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_loop_reuses_the_pages_of_a_dropped_result(call, pool):
    expected = call().clone()
    address = call().fill_(-1).data_ptr()
    assert address in {block.ctypes.data for block in pool.idle.values()}
    again = call()
    assert again.data_ptr() == address
    assert torch.equal(again, expected)


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_that_can_be_reached_is_not_handed_out(hold):
    first = CALLS["combinations"]()
    address = first.data_ptr()
    holder = hold(first)
    del first
    assert CALLS["combinations"]().data_ptr() != address
    del holder


def test_little_is_held_after_the_last_result(pool):
    small, large, dropped = block(100), block(300), block(300)
    del dropped
    assert idle(pool) == 300
    del small
    assert idle(pool) == 400
    del large
    assert idle(pool) == 100


def test_new_pages_are_not_taken_beside_many_idle_ones(pool):
    kept, dropped = block(300), block(300)
    del dropped
    other = block(500)
    assert idle(pool) == 0
    assert len(kept) == 300 * MB
    assert len(other) == 500 * MB


def test_threads_never_share_a_block():
    def work(mark):
        for _ in range(200):
            mine = block(1)
            mine.fill(mark)
            assert np.all(mine == mark)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@needs_posix
def test_ctrl_c_is_never_lost_in_a_loop_of_batches_and_products():
    code = """
        import signal, sys, time
        sys.unraisablehook = lambda lost: print("lost", lost.object)
        X, x = js.as_csr(np.ones((600, 300), np.float32)), torch.ones(300, 64, requires_grad=True)
        def step():
            batch = js.select_rows(X, np.arange(500), layout="matrix")
            torch.autograd.grad((batch[:, ::-1] @ x).sum(), x)
        step()
        for number in signal.SIGALRM, signal.SIGINT:  # a background job starts out ignoring it
            signal.signal(number, signal.default_int_handler)
        for delay in np.random.default_rng(0).uniform(1e-4, 4e-3, 500):
            try:
                end = time.monotonic() + 5
                signal.setitimer(signal.ITIMER_REAL, delay)
                while time.monotonic() < end:
                    step()
                exit("lost")
            except (KeyboardInterrupt, SystemError):
                pass
        print("all arrived")
    """
    assert run_code(code).strip() == "all arrived"
