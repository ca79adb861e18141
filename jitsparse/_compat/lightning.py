"""Lightning's private records, which it uses to build a loader again with another sampler.

If it renames them, a loader that it rebuilds raises an error about its arguments.
"""

from collections.abc import Collection

from torch.utils.data import DataLoader

#: Begins the names of the attributes in which Lightning records how a loader was made.
PREFIX = "__pl_"


def forget_arguments(loader: DataLoader, names: Collection[str]) -> None:
    """Drop some of the arguments that Lightning recorded when a hook of its built the loader.

    It passes them again beside `sampler` and `shuffle=False`, so the others become keywords.
    """
    record = vars(loader)
    if not {"__pl_saved_args", "__pl_saved_arg_names", "__pl_saved_kwargs"} <= record.keys():
        return
    arguments = dict(zip(record["__pl_saved_arg_names"], record["__pl_saved_args"], strict=True))
    arguments |= record["__pl_saved_kwargs"]
    for name in names:
        arguments.pop(name, None)
    record["__pl_saved_kwargs"] = arguments
    record["__pl_saved_args"] = ()
    record["__pl_saved_arg_names"] = ()


def wrapped_sampler(sampler: object) -> object | None:
    """Return the sampler within Lightning's `DistributedSamplerWrapper`, or None for any other."""
    dataset_of_indices = getattr(sampler, "dataset", None)
    return getattr(dataset_of_indices, "_sampler", None)
