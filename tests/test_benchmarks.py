"""The benchmarks' own rules."""

import json
import re
import sys

import pytest
import torch

from benchmarks import gpu_check, report, results
from benchmarks.harness import FIRST, LIMIT, OURS, Options, race
from tests.support import needs_posix, run


def test_a_wrong_contender_is_not_timed():
    calls = {OURS: lambda: torch.ones(2), "peer": lambda: torch.zeros(2)}
    with pytest.raises(AssertionError, match="not close"):
        race(Options(quick=True), "", "", calls)


def test_the_chart_takes_the_fastest_peer():
    ms = {OURS: 2, FIRST: 3, "slow": 80, "fast": 4, LIMIT: 1}
    assert report.against_the_fastest_peer(ms) == (2, "fast")


def test_each_machine_has_a_file_of_its_own(tmp_path, monkeypatch):
    here = results.describe()
    for gpu in "none", "H100":
        monkeypatch.setattr(results, "describe", lambda gpu=gpu: here | {"GPU": gpu})
        saved = results.read(tmp_path)
        assert saved["suites"] == {}
        results.write(saved | {"suites": {gpu: []}}, tmp_path)
    assert results.read(tmp_path)["suites"] == {"H100": []}
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
def test_a_missing_peer_is_skipped_and_named():
    code = (
        "import sys; sys.modules.update(polars=None, fastremap=None, pandas=None)\n"
        "from benchmarks.__main__ import main; main(['unique', '--quick'])"
    )
    printed = run("-c", code, PYTHONIOENCODING="ascii:replace")
    assert "need fastremap, pandas, polars: not installed" in printed


def test_the_manual_shows_the_saved_results_and_no_targets():
    text = report.PAGE.read_text("utf-8")
    saved = json.loads(
        (report.ROOT / re.search(r"benchmarks/results/\S+json", text)[0]).read_text()
    )
    for page in text, report.README.read_text("utf-8"):
        assert report.fill(page, report.tables(saved)) == page
    assert not re.search("(?i)target|missed", text)


@needs_posix
@pytest.mark.slow
def test_the_gpu_check_goes_on_past_failures_and_hangs(tmp_path, monkeypatch, capsys):
    def step(name, code):
        return gpu_check.Step(name, [sys.executable, "-c", code], {})

    failing = step("failing", "print(*['FAILED a test'] * 99, sep='\\n'); exit(1)")
    missing = gpu_check.Step("missing", ["no-such-sanitizer"], {})
    # A shell starts its background jobs with interrupts ignored.
    interruptible = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    hanging = step("hanging", f"{interruptible}; import time; time.sleep(999)")
    monkeypatch.setattr(gpu_check, "TESTS_END", 5)
    monkeypatch.setattr(gpu_check, "checks", lambda _: [failing, missing, hanging])
    monkeypatch.setattr(gpu_check, "benchmarks", lambda *_: [step("last", "print('done')")])
    assert gpu_check.main([str(tmp_path), "--emulate"]) == 1
    verdicts = [step["verdict"] for step in json.loads((tmp_path / "steps.json").read_text())]
    assert verdicts == ["passed", "FAILED", "NOT RUN", "TIMED OUT", "passed"]
    printed = capsys.readouterr().out
    assert (printed) == (tmp_path / "verdict.txt").read_text()
    assert len(printed.splitlines()) == gpu_check.SCREEN
    assert "KeyboardInterrupt" in (tmp_path / "steps.log").read_text()
    assert len(list(tmp_path.iterdir())) == 3
    assert gpu_check.main([str(tmp_path), "--emulate", "--only", "last"]) == 0


@needs_posix
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_gpu_check_fails_without_a_gpu(tmp_path):
    assert gpu_check.main([str(tmp_path)]) == 1
