"""Parquet: one file, or a folder of them with any Hive partitions. pyarrow does all parsing."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jitsparse._data.arrow import Place
from jitsparse._io import tabular
from jitsparse._io.contents import Contents
from jitsparse._io.options import Options
from jitsparse._io.tabular import Rows
from jitsparse._runtime.interop import import_optional

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

MAGIC = b"PAR1"
PIECE_ENTRIES = 1 << 21  # about how many items of one column are decoded at a time
READ_BYTES = 1 << 20  # of a column at a time. pyarrow would read all that a row group has of it

#: Tables keep files that are no longer part of them, and only this log says which.
_TABLE_LOGS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")


def files_in(folder: Path) -> list[Path]:
    """Return the Parquet files under a folder by name, without those that Spark hides."""
    files = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden and _is_parquet(path):
            files.append(path)
    return files


def _is_parquet(file: Path) -> bool:
    """Go by the name too, so that a damaged file is refused and not left out."""
    with open(file, "rb") as stream:
        return file.suffix.lower() == ".parquet" or stream.read(len(MAGIC)) == MAGIC


def read(path: Path, files: list[Path], options: Options) -> Contents:
    """Read `files`, which are `path` itself or lie under it."""
    if any(next(path.glob(log), None) for log in _TABLE_LOGS):
        raise ValueError(
            "it is a Delta, Hudi or Iceberg table, whose files may hold deleted rows; read it with "
            "its own library and pass that to from_arrow, or write it as plain Parquet"
        )
    return tabular.read(_Files(path, files), options)


class _Files:
    def __init__(self, root: Path, files: list[Path]) -> None:
        pa = import_optional("pyarrow", "pyarrow")
        self.root = root
        schemas = []
        self.n_rows = 0
        for file in files:
            with self._opened(file) as parquet:
                schemas.append(parquet.schema_arrow)
                self.n_rows += parquet.metadata.num_rows
        partition_schema, self.partition_keys = _partitions(root, files, schemas[0])
        self.schema = pa.unify_schemas([*schemas, partition_schema], promote_options="permissive")

    def read(self, columns: list[str]) -> Iterator[Rows]:
        if self.n_rows == 0:
            yield tabular.no_rows(self.schema, columns).columns, Place(f"column {columns[0]!r}")
            return
        for file in self.partition_keys:
            title = f"column {columns[0]!r}" + ("" if file == self.root else f" of {file}")
            with self._opened(file) as parquet:
                yield from self._read_file(parquet, self.partition_keys[file], columns, title)

    def _read_file(
        self, parquet: "pq.ParquetFile", keys: dict[str, Any], columns: list[str], title: str
    ) -> Iterator[Rows]:
        import pyarrow as pa

        n_rows = parquet.metadata.num_rows
        types = [self.schema.field(name).type for name in columns]
        stored = parquet.schema_arrow.names
        if len(columns) == 1 and columns[0] in keys and columns[0] not in stored:
            yield [pa.repeat(pa.scalar(keys[columns[0]], types[0]), n_rows)], Place(title)
            return
        if missing := [name for name in columns if name not in stored]:
            raise ValueError(
                f"{title} cannot be read, as that file lacks {missing[0]!r}; choose the columns "
                "that all have with fields="
            )
        first_row = 0
        try:
            batches = parquet.iter_batches(_rows_in_a_piece(parquet, columns), columns=columns)
            for batch in _one_ahead(batches):
                arrays = [batch[name].cast(kind) for name, kind in zip(columns, types, strict=True)]
                yield arrays, Place(title, first_row)
                first_row += len(batch)
        except (OSError, pa.ArrowException) as error:
            raise ValueError(f"{title} is damaged at row {first_row} or later: {error}") from error
        if first_row != n_rows:
            raise ValueError(f"{title} is damaged: it ends after {first_row} of {n_rows} rows")

    @contextlib.contextmanager
    def _opened(self, file: Path) -> Iterator["pq.ParquetFile"]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            parquet = pq.ParquetFile(
                file, buffer_size=READ_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        except PermissionError:
            raise
        except (OSError, pa.ArrowException) as error:
            name = "it" if file == self.root else file
            raise ValueError(f"{name} is damaged: {error}") from error
        with parquet:
            yield parquet


def _one_ahead(batches: Iterator["pa.RecordBatch"]) -> Iterator["pa.RecordBatch"]:
    """Yield each batch while a thread decodes the next."""
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, batches, None)
        while (batch := upcoming.result()) is not None:
            upcoming = thread.submit(next, batches, None)
            yield batch


def _partitions(
    root: Path, files: list[Path], stored: "pa.Schema"
) -> tuple["pa.Schema", dict[Path, dict[str, Any]]]:
    """Return the columns that folders such as "day=1" stand for, and each file's values of them."""
    import pyarrow as pa
    import pyarrow.dataset as ds

    if files == [root]:
        return pa.schema([]), {root: {}}
    dataset = ds.dataset(
        [file.as_posix() for file in files],
        format="parquet",
        partitioning="hive",
        partition_base_dir=root.as_posix(),
    )
    schema = pa.schema([field for field in dataset.schema if field.name not in stored.names])
    fragments = dataset.get_fragments()
    nulls = dict.fromkeys(schema.names)
    keys = [nulls | ds.get_partition_keys(fragment.partition_expression) for fragment in fragments]
    return schema, dict(zip(files, keys, strict=True))


def _rows_in_a_piece(parquet: "pq.ParquetFile", columns: list[str]) -> int:
    """Return how many rows hold `PIECE_ENTRIES` items, in the group where rows are longest."""
    longest_mean = 1.0
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        for leaf in map(group.column, range(group.num_columns)):
            if leaf.path_in_schema.startswith(f"{columns[0]}."):
                longest_mean = max(longest_mean, leaf.num_values / max(group.num_rows, 1))
    return max(int(PIECE_ENTRIES / longest_mean), 1)
