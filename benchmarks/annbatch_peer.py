"""annbatch's conversion and epochs, as a script that prints their seconds.

It needs Python 3.12, so `ANNBATCH_PYTHON` may name another interpreter for it.
"""

import os
import sys
import time
from pathlib import Path


def drop_from_cache(path):
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with open(file, "rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(store, *paths):
    import zarr
    from annbatch import DatasetCollection, Loader

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    start = time.perf_counter()
    (collection := DatasetCollection(store)).add_adatas(paths)
    print(time.perf_counter() - start)
    loader = Loader(batch_size=1024, chunk_size=64, preload_nchunks=256, shuffle=True)
    loader.use_collection(collection)
    for is_cold in [False] * 4 + [True] * 3:  # the first warms up
        if is_cold:
            drop_from_cache(Path(store))
        start = time.perf_counter()
        for _ in loader:
            pass
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
