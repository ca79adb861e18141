"""The package's source as it was at import.

Kernels compile at their first call. By then an upgrade may have replaced the files, which would
no longer describe the code that is running.
"""

import functools
import hashlib
import re
import sys
from pathlib import Path

_IMPORT = re.compile(rb"^from (jitsparse[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_PACKAGE = Path(__file__).parents[1]
_AT_IMPORT = {
    file: file.read_bytes()
    for pattern in ("*.py", "_[a-z]*/**/*.py", "_ops/*/*.cu", "_runtime/*.cuh")
    for file in _PACKAGE.glob(pattern)
}


def source_of(file: Path) -> bytes:
    """Return what a file held at import, or if it is not the package's, what it holds now."""
    return _AT_IMPORT[file] if file in _AT_IMPORT else file.read_bytes()


@functools.cache
def source_digest(module: str) -> str:
    """Hash a module and all that it imports from jitsparse. Numba would watch only the module."""
    sources: dict[Path, bytes] = {}
    waiting = [_source_file(module)]
    while waiting:
        file = waiting.pop()
        if file is None or file in sources:
            continue
        sources[file] = source_of(file)
        for origin, names in _IMPORT.findall(sources[file]):
            package = origin.decode()
            for name in re.findall(r"\w+", names.decode()):  # a module, or something within one
                waiting.append(_source_file(f"{package}.{name}") or _source_file(package))
    return hashlib.sha256(b"".join(sources[file] for file in sorted(sources))).hexdigest()


@functools.cache
def _source_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return None if file is None else Path(file)
