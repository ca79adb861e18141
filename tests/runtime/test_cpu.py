"""The ways in which Numba, DLPack and torch go wrong together."""

import concurrent.futures
import os
import re
import shutil
import time
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import jitsparse as js
from jitsparse._ops.rows import cpu as rows
from jitsparse._runtime import compiling, cpu, source_files, threads
from jitsparse._runtime.interop import as_tensor, to_numpy
from tests.support import A, dense, needs_posix, random_csr, run_code

PACKAGE = Path(js.__file__).parent

LARGE = """
        torch.set_num_threads(2)
        X = js.as_csr(np.ones((2000, 100), np.float32))
        def total():
            return js.select_rows(X, range(2000)).values().numpy().sum()
"""


@pytest.mark.parametrize("layer", ["default", "workqueue"])
@needs_posix
def test_forks_and_threads_work_after_a_parallel_launch(layer):
    code = """
        import concurrent.futures, os
        assert total() == 200_000
        if not (pid := os.fork()):
            os._exit(int(total() != 200_000))
        assert os.waitpid(pid, 0)[1] == 0
        loader = js.SparseLoader(
            js.SparseDataset(X), 2000, num_workers=1, multiprocessing_context="fork",
            worker_init_fn=lambda _: torch.set_num_threads(2), timeout=120,
            transform=lambda batch: batch[0].values().numpy().sum(),  # torch's threads would hang
        )
        assert next(iter(loader)) == 200_000
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            print(*set(pool.map(lambda _: int(total()), range(100))))
    """
    assert run_code(LARGE + code, NUMBA_THREADING_LAYER=layer).split() == ["200000"]


@needs_posix
def test_a_child_that_is_forked_while_another_thread_compiles_can_compile():
    code = """
        import os, signal, threading, time
        from numba.core.compiler_lock import global_compiler_lock
        held = threading.Event()
        def compile_slowly():
            with global_compiler_lock:
                held.set(), time.sleep(0.5)
        threading.Thread(target=compile_slowly).start()
        held.wait()
        if not (pid := os.fork()):
            signal.alarm(100)
            os._exit(int(total() != 200_000))
        print(os.waitpid(pid, 0)[1])
    """
    assert run_code(LARGE + code).split() == ["0"]


def test_importing_compiles_nothing_and_threads_change_nothing():
    code = """
        import multiprocessing, numba, sys
        from jitsparse._ops.structure.checks import _all_canonical, is_canonical_row
        from jitsparse._ops.rows.cpu import _copy_rows
        assert not (_copy_rows.builds or _all_canonical.builds or is_canonical_row.signatures)
        assert not {"cupy", "torch._dynamo", "h5py", "sklearn"} & set(sys.modules)
    """
    after = """
        total()
        print(js._runtime.cpu._compiled_driver.cache_info().currsize, torch.get_num_threads())
        print(multiprocessing.get_start_method(allow_none=True), numba.get_num_threads())
    """
    printed = run_code(code + LARGE + after, NUMBA_NUM_THREADS="4")
    assert printed.split() == ["1", "2", "None", "4"]


@pytest.mark.slow
@needs_posix
def test_kernels_compile_without_a_writable_cache(tmp_path):
    package = shutil.copytree(
        Path(js.__file__).parent, tmp_path / "jitsparse", ignore=lambda *_: ["__pycache__"]
    )
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()  # a file in the folder's place stops even root
    blocked = str(package / "__pycache__")
    code = """
        from jitsparse._runtime.compiling import cache_folder
        print(cache_folder(), js.select_rows(np.eye(2), [1], layout="dense").tolist())
    """
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked)
    printed = run_code(code, PYTHONSAFEPATH="1", PYTHONPATH=str(tmp_path), **homes)
    assert printed.strip() == "None [[0.0, 1.0]]"


FIRST_CALL = """
    import sys
    sys.stderr = sys.stdout
    print(js.as_csr(scipy.sparse.eye_array(2).tocsr()).sum(1).tolist())
"""


def test_a_process_says_once_that_it_compiles_and_nothing_with_a_warm_cache(tmp_path):
    notice, result = run_code(FIRST_CALL, NUMBA_CACHE_DIR=str(tmp_path)).splitlines()
    assert re.fullmatch("jitsparse: compiling .* The result is kept.*", notice)
    assert run_code(FIRST_CALL, NUMBA_CACHE_DIR=str(tmp_path)).splitlines() == [result]


def test_the_notice_of_compiling_can_be_silenced(tmp_path):
    silence = "\n    import logging; logging.getLogger('jitsparse').setLevel('ERROR')"
    assert run_code(silence + FIRST_CALL, NUMBA_CACHE_DIR=str(tmp_path)) == "[1.0, 1.0]\n"


@needs_posix
def test_a_warm_cache_is_used_where_it_is_read_only(tmp_path):
    without_privileges = []
    if os.geteuid() == 0:  # root writes anywhere, unless it gives up that capability
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv, to make a folder read-only for root")
        without_privileges = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"]
    run_code(FIRST_CALL, NUMBA_CACHE_DIR=str(tmp_path / "built"))
    image = (tmp_path / "built").rename(tmp_path / "image")
    (image / "jitsparse").chmod(0o555)
    environment = {"NUMBA_CACHE_DIR": str(image), "NUMBA_DEBUG_CACHE": "1"}
    code = f"{FIRST_CALL}    js.show_config()"
    package = shutil.copytree(PACKAGE, tmp_path / "jitsparse", ignore=lambda *_: ["__pycache__"])
    environment |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": str(package.parent)}
    printed = run_code(code, launcher=without_privileges, **environment)
    assert f"{image / 'jitsparse'} (read-only)" in printed
    assert f"data loaded from '{image}" in printed
    assert not re.search("compiling|data saved", printed)


@cpu.kernel
def _last_element(matrix: cpu.In) -> float:
    return matrix[matrix.shape[0] - 1, matrix.shape[1] - 1] + matrix[0, 1]


def test_a_kernel_reads_any_cpu_tensor():
    matrix = torch.arange(6.0).view(2, 3)
    negated = torch.complex(matrix, matrix).conj().imag
    views = [matrix, matrix.T, matrix[:, 1:], negated, torch._efficientzerotensor(2, 3)]
    assert [_last_element(view) for view in views] == [6, 8, 7, -6, 0]
    with pytest.raises(ValueError, match="cannot read a tensor on meta"):
        _last_element(matrix.to("meta"))
    with pytest.raises(TypeError):
        _last_element(matrix[0])


def test_each_build_has_its_own_cache_entry():
    for dtype in (torch.float32, torch.int32):
        js.select_rows(js.as_csr(A, dtype=dtype), [0, 2])
    names = [build.py_func.__qualname__ for build in rows._copy_rows.builds.values()]
    assert len(set(names)) == len(names) >= 2


@cpu.parallel
def _note_threads(part: int, parts: int, size: int, out: cpu.Out) -> None:
    out[part] = numba.get_thread_id() + np.zeros(size)[size - 1]


@pytest.mark.filterwarnings("ignore:Cannot cache")
def test_parts_run_on_threads_until_those_lose_time(set_threads):
    set_threads(2)
    out = np.empty(2)
    _note_threads(2, 1, out)
    assert out[1] == (numba.config.NUMBA_NUM_THREADS > 1) or numba.threading_layer() == "tbb"
    now = time.perf_counter_ns()
    _note_threads.launcher.note(0, now - 2 * threads.MOST_LOSS, now + 10**11)
    _note_threads(2, 1, out)
    assert out.tolist() == [0, 0]


@pytest.mark.parametrize("parts", [1, 2])
def test_a_part_that_cannot_allocate_raises(parts):
    with pytest.raises(MemoryError):
        _note_threads(parts, 2**59, np.empty(2))


def test_read_only_and_strided_arrays_compile_nothing_new():
    js.select_rows(A, [0, 2])
    builds = len(rows._copy_rows.builds)
    X = A.copy()
    X.indices.flags.writeable = False
    X.data = np.repeat(X.data, 2)[::2]
    assert_array_equal(dense(js.select_rows(X, np.arange(3)[::2])), A[[0, 2]].toarray())
    assert len(rows._copy_rows.builds) == builds


def test_threads_share_a_matrix(set_threads):
    set_threads(2)
    X = random_csr(0)
    matrix = js.as_csr(X)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda i: js.select_rows(matrix, range(i)), range(40)))
    for i, batch in enumerate(batches):
        assert_array_equal(dense(batch), X[:i].toarray())


def test_views_that_dlpack_gets_wrong_keep_their_values():
    negated = torch.tensor([[1 + 2j, 0]]).conj().imag
    assert negated.is_neg()
    assert (
        to_numpy(negated).tolist() == js.as_csr(negated).to_scipy().toarray().tolist() == [[-2, 0]]
    )
    assert to_numpy(torch.tensor([1j]).conj()).tolist() == [-1j]
    assert to_numpy(torch.ones(1, requires_grad=True)).tolist() == [1]
    assert as_tensor(np.arange(3)[::-1], "x").tolist() == [2, 1, 0]
    assert as_tensor(np.array([(1, 2), (3, 4)], "i1,i4")["f1"], "x").tolist() == [2, 4]


def test_arrays_cross_without_copies():
    array = np.arange(4.0)
    tensor = as_tensor(array, "x")
    assert tensor.data_ptr() == array.ctypes.data == to_numpy(tensor).ctypes.data


def test_a_source_may_move_to_shared_memory():
    source = torch.tensor(A.toarray()).to_sparse_csr()
    matrix = js.as_csr(source)
    js.select_rows(matrix, [0])
    source.values().share_memory_()
    assert_array_equal(dense(js.select_rows(matrix, slice(None))), A.toarray())


@needs_posix
def test_a_forked_child_runs_an_epoch_and_torchs_own_operations():
    code = """
        import os, signal
        total()
        if not (pid := os.fork()):
            signal.alarm(100)
            dataset = js.SparseDataset(X, torch.ones(100, 2000).T)
            os._exit(int(sum(y.sum() for _, y in js.SparseLoader(dataset, 2000)) != 200_000))
        print(os.waitpid(pid, 0)[1])
    """
    assert run_code(LARGE + code).split() == ["0"]


@needs_posix
def test_ctrl_c_never_leaks_the_thread_pool():
    code = """
        import signal
        from jitsparse._ops.reductions.cpu import _sum_rows
        from jitsparse._runtime import cpu
        arguments = 2, np.arange(3), np.ones(2), np.zeros(2)
        _sum_rows(*arguments)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-4, 3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    _sum_rows(*arguments)
            except (KeyboardInterrupt, SystemError):
                assert cpu.threads.is_free()
        print("free")
    """
    assert run_code(code).split() == ["free"]


@pytest.mark.slow
@needs_posix
def test_a_damaged_or_full_cache_only_costs_time(tmp_path):
    code = "print(js.as_csr(scipy.sparse.eye_array(2).tocsr()).nnz)"
    cache = str(tmp_path)
    for suffix in "nbi", "nbc":
        assert run_code(code, NUMBA_CACHE_DIR=cache).split() == ["2"]
        (file,) = tmp_path.rglob(f"*.{suffix}")
        file.write_bytes(b"")
        assert run_code(code, NUMBA_CACHE_DIR=cache).split() == ["2"]
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))\n"
    assert run_code(full + code, NUMBA_CACHE_DIR=cache).split() == ["2"]


def test_a_damaged_entry_of_a_read_only_cache_is_compiled_into_the_writable_one(
    tmp_path, monkeypatch
):
    def answer():
        return 42

    def call(writable, read_only):
        folders = compiling._Folders(writable, read_only)
        monkeypatch.setattr(compiling, "_cache_folders", lambda: folders)
        return cpu.kernel(answer)()

    image, scratch = tmp_path / "image", tmp_path / "scratch"
    call(image, [])
    (entry,) = image.glob("*.nbc")
    entry.write_bytes(b"damaged")
    monkeypatch.setattr(Path, "unlink", lambda _: None)
    assert call(scratch, [image]) == 42
    assert len(list(scratch.glob("*.nbc"))) == 1


def test_a_generic_cache_does_not_depend_on_the_processor(monkeypatch):
    monkeypatch.setattr(compiling.numba.config, "CPU_NAME", "generic")
    monkeypatch.setattr(compiling.numba.config, "CPU_FEATURES", "")
    assert compiling._platform.__wrapped__()[2:] == ("generic", "")


@pytest.mark.parametrize(
    ("edited", "recompiles"),
    [
        ("_ops/rows/cpu.py", True),
        ("_ops/structure/__init__.py", True),
        ("_runtime/simd.py", True),
        ("_ops/rows/__init__.py", False),
        ("_ops/unique/radix.py", False),
    ],
)
def test_a_kernels_cache_key_covers_what_it_imports_and_no_more(edited, recompiles, monkeypatch):
    digest = source_files.source_digest.__wrapped__
    before = digest(rows.__name__)
    monkeypatch.setattr(Path, "read_bytes", lambda path: b"upgraded since")
    assert digest(rows.__name__) == before
    edited_source = source_files.source_of(PACKAGE / edited) + b"#"
    monkeypatch.setitem(source_files._AT_IMPORT, PACKAGE / edited, edited_source)
    assert (digest(rows.__name__) != before) == recompiles


def test_every_import_has_the_form_that_cache_keys_follow():
    for path in (*PACKAGE.glob("_ops/**/*.py"), *PACKAGE.glob("_runtime/*.py")):
        imports = re.findall(r"(?m)^\s*(?:from|import) (?:jitsparse|\.)", path.read_text("utf-8"))
        assert len(imports) == len(source_files._IMPORT.findall(path.read_bytes())), path


def test_a_disabled_jit_is_named():
    code = """
        try:
            js.unique(torch.ones(3))
        except RuntimeError as error:
            print(error)
    """
    assert "NUMBA_DISABLE_JIT" in run_code(code, NUMBA_DISABLE_JIT="1")


def test_a_helper_that_counts_no_references_may_not_return_an_array():
    @cpu.helper
    def same(array):
        return array

    with pytest.raises(Exception, match="allocating_helper"):
        numba.njit(lambda array: same(array))(np.ones(1))


def test_an_empty_result_has_ordinary_strides():
    assert js.select_rows(js.as_csr([[0.0]]), [0], layout="matrix").indices.stride() == (1,)
