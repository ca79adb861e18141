"""The benchmarks' own rules."""

import json
import re

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import report
from benchmarks.harness import FIRST, LIMIT, OURS, Options, race
from tests.support import run


def test_a_wrong_contender_is_not_timed():
    calls = {OURS: lambda: torch.ones(2), "peer": lambda: torch.zeros(2)}
    with pytest.raises(AssertionError, match="not close"):
        race(Options(quick=True), "", "", calls)


def test_the_chart_takes_the_fastest_peer():
    ms = {OURS: 2, FIRST: 3, "slow": 80, "fast": 4, LIMIT: 1}
    assert report.against_the_fastest_peer(ms) == (2, "fast")


def test_each_machine_has_a_file_of_its_own(tmp_path, monkeypatch):
    here = command.describe()
    for gpu in "none", "H100":
        monkeypatch.setattr(command, "describe", lambda gpu=gpu: here | {"GPU": gpu})
        saved = command.open_results(tmp_path)
        assert saved["suites"] == {}
        command.save_results(saved | {"suites": {gpu: []}}, tmp_path)
    assert command.open_results(tmp_path)["suites"] == {"H100": []}
    assert len(list(tmp_path.iterdir())) == 2


def test_a_missing_peer_is_skipped_and_named():
    code = (
        "import sys; sys.modules.update(polars=None, fastremap=None, pandas=None)\n"
        "from benchmarks.__main__ import main; main(['unique', '--quick'])"
    )
    assert "need fastremap, pandas, polars: not installed" in run("-c", code)


def test_the_manual_shows_the_saved_results_and_no_targets():
    text = report.PAGE.read_text("utf-8")
    saved = json.loads(
        (report.ROOT / re.search(r"benchmarks/results/\S+json", text)[0]).read_text()
    )
    assert report.fill(text, report.tables(saved)) == text
    assert not re.search("(?i)target|missed", text)
