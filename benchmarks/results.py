"""The saved results: one file for each machine, with its versions and threads."""

import hashlib
import json
import re
from pathlib import Path

from jitsparse._config import _version, describe

PEERS = ["pandas", "Polars", "fastremap", "scDataset", "anndata", "scanpy", "scvi-tools"]
PEERS += ["scikit-learn", "sparse_dot_topn", "pyarrow", "datasets"]
FOLDER = Path(__file__).with_name("results")


def read(folder):
    """Return what this machine has measured so far."""
    machine = describe() | {name: _version(name) for name in PEERS}
    del machine["compile cache"], machine["environment"]  # they hold local paths
    words = re.findall(r"[a-z\d]+", machine["CPU"].lower())
    name = "-".join([*words, hashlib.sha256(repr(machine).encode()).hexdigest()[:8]])
    path = folder / f"{name}.json"
    blank = {"name": name, "machine": machine, "suites": {}}
    return json.loads(path.read_text()) if path.exists() else blank


def write(saved, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{saved['name']}.json").write_text(json.dumps(saved, indent=1) + "\n")
