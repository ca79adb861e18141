"""Check that a wheel holds the whole package, and runs the README's first example on its own."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEEL = Path(sys.argv[1]).resolve()

files = (path for path in (ROOT / "jitsparse").rglob("*.*") if "__pycache__" not in path.parts)
missing = {path.relative_to(ROOT).as_posix() for path in files}
missing -= set(zipfile.ZipFile(WHEEL).namelist())
if missing:
    sys.exit(f"{WHEEL.name} lacks {sorted(missing)}")

example = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))[0]
with tempfile.TemporaryDirectory() as folder:
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, WHEEL
    subprocess.run([sys.executable, *install], check=True)
    code = f"{example}\nassert js.__file__.startswith({folder!r}), js.__file__"
    environment = os.environ | {"PYTHONPATH": folder}
    subprocess.run([sys.executable, "-P", "-c", code], cwd=folder, env=environment, check=True)
print(f"{WHEEL.name} is whole and runs")
