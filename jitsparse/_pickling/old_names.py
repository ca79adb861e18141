"""The names that the pickles of all releases hold, and what each means today."""

import sys
from types import ModuleType, SimpleNamespace

import torch

from jitsparse import _csr, _io, _nn
from jitsparse._config import show_config
from jitsparse._data import combinations, dataset, field, samples, table, table_dataset
from jitsparse._loader import (
    collate,
    frameworks,
    loader,
    sampler,
    workers,
)
from jitsparse._ops import combinations as combination_ops
from jitsparse._ops import rows, unique
from jitsparse._ops.combinations.space import Space
from jitsparse._pickling import matrices, upgrades
from jitsparse._runtime import mapping

#: The loader's modules, which lay in `_data` until release 0.2, and in `_loader` in release 0.3.
#: Only the attributes of its private classes are read, so where one still exists, it serves too.
_LOADER_NAMES: dict[str, dict[str, object]] = {
    "collate": {"SparseCollate": collate.SparseCollate, "Unbatched": collate.Unbatched},
    "frameworks": {
        "GroupedBatches": frameworks.GroupedBatches,
        "UnshardedSampler": frameworks.UnshardedSampler,
        "_WholeJob": frameworks.UnshardedSampler,
    },
    "groups": {"Groups": SimpleNamespace},
    "loader": {"SparseLoader": loader.SparseLoader, "_Iterators": dict},
    "order": {"Order": SimpleNamespace},
    "progress": {"Position": SimpleNamespace, "Progress": SimpleNamespace},
    "sampler": {"RowSampler": sampler.RowSampler, "Shard": sampler.Shard},
    "workers": {"Workers": workers.Workers},
}

#: By old module and old name. It lists what has not moved too, so that any module may. A function
#: or a class that is pickled by itself is named by its module, so all public ones are here.
OLD_NAMES: dict[str, dict[str, object]] = {
    "_config": {"show_config": show_config},
    "_csr.convert": {"as_csr": _csr.as_csr},
    "_csr.functions": {"select_rows": _csr.select_rows},
    "_csr.lazy": {"LazyMatrix": _csr.LazyMatrix},
    "_csr.matrix": {"CSRMatrix": _csr.CSRMatrix, "_unpickle": matrices.build_matrix},
    "_csr.products": {"matmul": _csr.matmul, "sampled_matmul": _csr.sampled_matmul},
    "_csr.ranking": {"matmul_topk": _csr.matmul_topk, "topk": _csr.topk},
    "_csr.selection": {"select_rows": _csr.select_rows},
    "_data.combinations": {"CombinationsDataset": combinations.CombinationsDataset},
    "_data.dataset": {"SparseDataset": dataset.SparseDataset, "concat": dataset.concat},
    "_data.field": {"RowNames": field.RowNames},
    "_data.fields": {},
    "_data.fields.base": {"ListField": SimpleNamespace},
    "_data.fields.dense": {"DenseField": upgrades.dense_field},
    "_data.fields.selected": {"SelectedField": SimpleNamespace},
    "_data.fields.sparse": {"_sparse_field": upgrades.sparse_field},
    "_data.lazy": {"FieldMatrix": upgrades.matrix_of_field},
    "_data.names": {
        "EncodedNames": upgrades.encoded_names,
        "JoinedNames": upgrades.ViewOfNames,
        "Names": SimpleNamespace,
        "SelectedNames": upgrades.ViewOfNames,
    },
    "_data.pickling": {"restore": upgrades.restore_version_1},
    "_data.samples": {"DictSample": samples.DictSample, "TupleSample": samples.TupleSample},
    "_data.table": {"Table": table.Table},
    "_data.wrappers": {"TableDataset": table_dataset.TableDataset},
    "_io": {
        "convert": _io.convert,
        "from_anndata": _io.from_anndata,
        "from_arrow": _io.from_arrow,
        "load": _io.load,
        "save": _io.save,
    },
    "_io.npz": {"_reopen": upgrades.reopen},
    "_nn": {"SparseLinear": _nn.SparseLinear},
    "_nn.adam": {"SparseAdam": _nn.SparseAdam},
    "_nn.clipping": {"clip_grad_norm_": _nn.clip_grad_norm_},
    "_nn.embedding": {"SparseEmbeddingBag": _nn.SparseEmbeddingBag},
    "_nn.layers": {"SparseEmbeddingBag": _nn.SparseEmbeddingBag, "SparseLinear": _nn.SparseLinear},
    "_nn.optimizing": {"SparseAdam": _nn.SparseAdam, "clip_grad_norm_": _nn.clip_grad_norm_},
    "_nn.linear": {"SparseLinear": _nn.SparseLinear},
    "_ops.combinations": {
        "combinations": combination_ops.combinations,
        "iter_combinations": combination_ops.iter_combinations,
        "rank_combinations": combination_ops.rank_combinations,
        "unrank_combinations": combination_ops.unrank_combinations,
    },
    "_ops.combinations.space": {"Space": Space},
    "_ops.matmul": {"matmul": _csr.matmul},
    "_ops.rows": {
        "BatchFormat": rows.BatchFormat,
        "Request": rows.BatchFormat,
        "select_rows": _csr.select_rows,
    },
    "_ops.unique": {"unique": unique.unique},
    "_runtime.mapping": {"Region": mapping.Region, "_map_again": matrices.map_by_stamp},
    **{f"_data.{module}": names for module, names in _LOADER_NAMES.items()},
    **{f"_loader.{module}": names for module, names in _LOADER_NAMES.items()},
}


def install() -> None:
    """Put each old name where `pickle` looks for it, in an empty module if its own has gone."""
    for module_name, names in OLD_NAMES.items():
        full_name = f"jitsparse.{module_name}"
        module = sys.modules.setdefault(full_name, ModuleType(full_name))
        for name, meaning in names.items():
            vars(module).setdefault(name, meaning)

    _csr.CSRMatrix._wrap = staticmethod(upgrades.wrap_matrix)  # type: ignore[attr-defined]
    dataset.SparseDataset.__setstate__ = upgrades.set_dataset_state  # type: ignore[attr-defined]
    collate.SparseCollate.__setstate__ = upgrades.set_collate_state  # type: ignore[attr-defined]
    loader.SparseLoader.__setstate__ = upgrades.set_loader_state  # type: ignore[attr-defined]
    sampler.RowSampler.__setstate__ = upgrades.set_sampler_state  # type: ignore[attr-defined]

    # `torch.load` looks a name up in its own list. It has always allowed a matrix, and a user could
    # allow a layer by its class, whose name has changed since.
    torch.serialization.add_safe_globals(
        [
            (matrices.build_matrix, "jitsparse._csr.matrix._unpickle"),
            (_nn.SparseLinear, "jitsparse.SparseLinear"),
            (_nn.SparseEmbeddingBag, "jitsparse.SparseEmbeddingBag"),
            (_nn.SparseLinear, "jitsparse._nn.SparseLinear"),
            (_nn.SparseLinear, "jitsparse._nn.linear.SparseLinear"),
            (_nn.SparseEmbeddingBag, "jitsparse._nn.embedding.SparseEmbeddingBag"),
        ]
    )
