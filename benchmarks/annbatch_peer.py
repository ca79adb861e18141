"""annbatch, in a process of its own, since it needs Python 3.12.

The script reads one command a line, and answers each with one line of JSON. So the benchmarks can
check its results, and time it in turn with the other contenders.
"""

import contextlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys


class Annbatch:
    """The benchmarks' end of that process."""

    def __init__(self, python, store, paths):
        command = [python, "-P", __file__, store, *paths]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.store = store
        self.process = subprocess.Popen(command, text=True, **pipes)

    def ask(self, command):
        print(command, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


def drop_from_cache(path):
    """Make the system forget the pages of a file, or of all files in a folder."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    for file in files:
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class _Server:
    """Each public method is a command."""

    def __init__(self, store, paths):
        import zarr

        zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
        self._store, self._paths = store, paths

    def version(self):
        return importlib.metadata.version("annbatch")

    def convert(self):
        from annbatch import DatasetCollection

        shutil.rmtree(self._store, ignore_errors=True)
        self._collection = DatasetCollection(self._store)
        self._collection.add_adatas(self._paths)

    def open(self):
        from annbatch import Loader

        self._loader = Loader(batch_size=1024, chunk_size=64, preload_nchunks=256, shuffle=True)
        self._loader.use_collection(self._collection)

    def epoch(self):
        for _ in self._loader:
            pass

    def totals(self):
        """Return the number of rows in an epoch, and the sum of their counts."""
        sizes = [(batch["X"].shape[0], batch["X"].data.sum(dtype=float)) for batch in self._loader]
        return [sum(column) for column in zip(*sizes, strict=True)]


def main(store, *paths):
    server = _Server(store, paths)
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            answer = getattr(server, line.strip())()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
