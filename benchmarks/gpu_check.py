"""Everything that needs a GPU, in under ten minutes: the check, tests, memcheck and the benchmarks.

Each step is a process with a deadline, so a crash or a hang costs only that step.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jitsparse._calls import CALLS

ROOT = Path(__file__).parents[1]
#: Seconds from the start by which the check and the tests, and then everything, must have ended.
TESTS_END, END = 330, 560
GRACE = 5  # seconds in which an interrupted pytest prints its tracebacks
SCREEN = 60  # lines
PROBLEM = re.compile(r"^(ERROR|MISSED|=+ +(Invalid|Misaligned|at ))|^(\S+ +){0,3}FAILED")

#: A few tests that together launch every kernel, for the memory checkers.
SMALL_SET = [
    "tests/ops/test_rows.py::test_chosen_rows_match_scipy",
    "tests/csr/test_matrix.py::test_a_matrix_without_entries_supports_every_operation",
    "tests/ops/test_cuda.py::test_rows_of_any_length_are_summed",
    "tests/ops/test_matmul.py::test_every_path_of_the_kernels_matches_scipy",
    "tests/ops/test_matmul.py::test_broken_tensors_raise",
    "tests/ops/test_cuda.py::test_a_weights_gradient_matches_dense_float64",
    "tests/ops/test_cuda.py::test_bands_notice_a_column_that_changed_after_the_forward_pass",
    "tests/nn/test_layers.py::test_repeated_rows_get_torchs_update_in_any_type_and_layout",
    "tests/nn/test_losses.py::test_nan_comes_through_in_its_row_only",
    "tests/ops/test_unique.py::test_each_shape_matches_numpy_on_each_back_end",
    "tests/ops/test_combinations.py::test_long_combinations_match_itertools_with_tails_of_any_length",
    "tests/ops/test_combinations.py::test_streaming_and_the_dataset_match_itertools",
    "tests/ops/test_combinations.py::test_indices_that_are_no_combination_are_refused",
    "tests/ops/test_cuda.py::test_a_column_changed_behind_torchs_back_raises_by_the_next_call",
]
#: `jitsparse check`, for the groups of operations that are its arguments.
CHECK = """
import sys
from jitsparse._check import check
from jitsparse._runtime.backends import devices
sys.exit(not check(devices(), print, groups=sys.argv[1:]))
"""
#: The environment of a step that runs beside others.
ONE_SHARE = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
#: The groups of benchmarks in gpu.py.
GROUPS = ["loading", "batches", "unique", "combinations", "products", "real", "training", "threads"]


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str]


class Outcome(NamedTuple):
    name: str
    verdict: str  # passed, skipped, FAILED, TIMED OUT or NOT RUN
    seconds: float
    summary: str
    problems: list[str]


def kernel_names():
    sources = [file.read_text("utf-8") for file in sorted(ROOT.glob("jitsparse/**/*.cu"))]
    return re.findall(r"__global__ void (\w+)", "".join(sources))


def checks(emulate):
    """Return the steps that may run side by side, the longest first."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", "-pno:cacheprovider"]
    pytest += ["-k", "emulated"] if emulate else ["-m", "gpu"]
    memcheck = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1"]
    for name in kernel_names():  # torch's own kernels would take most of the time
        memcheck += ["--kernel-name", f"kns=_Z{len(name)}{name}"]  # as C++ mangles it
    memcheck += ["--report-api-errors", "no", *pytest, "-k", "not portable", *SMALL_SET]
    groups = [] if emulate else list(CALLS)  # the test suite runs the check on the stand-in
    files = [
        file
        for file in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(r"def test_\w+\([^)]*\b(device|gpu)\b", file.read_text("utf-8"))
    ]
    if emulate:  # the test suite has run all of them on the stand-in
        memcheck, files = [*pytest, SMALL_SET[1]], [ROOT / "tests" / "csr" / "test_convert.py"]
    return [
        Step("memcheck", memcheck, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
        *(Step(f"check_{name}", [sys.executable, "-c", CHECK, name], ONE_SHARE) for name in groups),
        *(Step(file.stem, [*pytest, str(file)], ONE_SHARE) for file in files),
    ]


def benchmarks(emulate, folder):
    command = [sys.executable, "-m", "benchmarks.gpu", f"--output={folder}"]
    if emulate:
        return [Step("bench", [*command, *GROUPS, "--emulate"], {})]
    return [Step(f"bench_{group}", [*command, group], {}) for group in GROUPS]


def perform(step, folder, deadline):
    """Run a step until it ends or `deadline` comes, with its output in a file of `folder`."""
    start = time.monotonic()
    log = folder / f"{step.name}.log"
    if start >= deadline:
        return Outcome(step.name, "NOT RUN", 0, "no time was left", [])
    if not shutil.which(step.command[0]):
        return Outcome(step.name, "NOT RUN", 0, f"{step.command[0]} is not on the path", [])
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment
    options = {"cwd": ROOT, "env": environment, "start_new_session": True}
    with log.open("w") as output:
        process = subprocess.Popen(step.command, stdout=output, stderr=output, **options)
    try:
        verdict = "FAILED" if process.wait(deadline - start) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "TIMED OUT"
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any workers
        process.wait()
    lines = log.read_text(errors="replace").strip().splitlines() or [""]
    if process.returncode == 5:  # pytest found nothing to run: the file needs an optional package
        verdict = "skipped"
    problems = [line for line in lines if PROBLEM.search(line)]
    return Outcome(step.name, verdict, time.monotonic() - start, lines[-1], problems)


def verdict_of(outcomes):
    """Return one screen: a line for each step, then as many of the problems as fit."""
    lines = [
        f"{name:<20}{verdict:<10}{seconds:4.0f} s  {summary}"
        for name, verdict, seconds, summary, _ in outcomes
    ]
    problems = [problem for outcome in outcomes for problem in outcome.problems]
    room = max(SCREEN - len(lines) - 1, 0)
    n_failed = failures(outcomes)
    last = f"{n_failed} of {len(outcomes)} steps did not pass" if n_failed else "No step failed"
    if problems[room:]:
        last += f"; the logs hold {len(problems[room:])} more failures or missed targets"
    return "\n".join(line[:120] for line in [*lines, *problems[:room], last])


def failures(outcomes):
    return sum(outcome.verdict not in ("passed", "skipped") for outcome in outcomes)


def run_steps(options, folder, logs, start):
    """Run the steps that were asked for, with the figures in `folder` and a log each in `logs`."""

    def chosen(steps):
        return [step for step in steps if re.search(options.only, step.name)]

    probe = "import torch; print(torch.cuda.get_device_name(), 'torch', torch.__version__)"
    probe = "print('the stand-in GPU')" if options.emulate else probe
    outcomes = [perform(Step("gpu", [sys.executable, "-c", probe], {}), logs, start + TESTS_END)]
    if failures(outcomes):  # every test would skip, and so pass
        return outcomes
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        steps = chosen(checks(options.emulate))
        outcomes += threads.map(lambda step: perform(step, logs, start + TESTS_END), steps)
    steps = chosen(benchmarks(options.emulate, folder))
    for done, step in enumerate(steps):  # each may take twice its share of the time left
        share = min(2 / (len(steps) - done), 1) * (start + END - time.monotonic())
        outcomes.append(perform(step, logs, time.monotonic() + share))
    return outcomes


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", default="build/gpu-check", help="for the logs and results"
    )
    parser.add_argument("--emulate", action="store_true", help="a short run on the stand-in GPU")
    parser.add_argument("--only", metavar="REGEX", default="", help="the steps to run, by name")
    options = parser.parse_args(arguments)
    start = time.monotonic()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = run_steps(options, folder, Path(scratch), start)
        logs = (
            f"#### {log.stem}\n{log.read_text(errors='replace')}"
            for log in sorted(Path(scratch).iterdir())
        )
        (folder / "steps.log").write_text("\n".join(logs), "utf-8")
    records = [outcome._asdict() for outcome in outcomes]
    (folder / "steps.json").write_text(json.dumps(records, indent=1))
    verdict = verdict_of(outcomes)
    (folder / "verdict.txt").write_text(verdict + "\n", "utf-8")
    print(verdict)
    return int(failures(outcomes) > 0)


if __name__ == "__main__":
    sys.exit(main())
