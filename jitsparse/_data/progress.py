"""A loader's position within an epoch, and its saved form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

VERSION = 1
_KEYS = ("version", "seed", "epoch", "done", "first_batch", "settings")


@dataclass
class Progress:
    epoch: int
    done: int = 0  # batches handed out
    first_batch: int | None = None  # a checksum of its rows, if the user's sampler chose them
    started: bool = False

    def resumes(self, epoch: int) -> bool:
        """Tell whether this is a loaded position that a pass over `epoch` should take up."""
        return self.epoch == epoch and not self.started

    def check_order(self, first_batch: int) -> None:
        """Note how the epoch begins, and raise if it began otherwise before it was saved."""
        if self.done and self.first_batch not in (None, first_batch):
            raise ValueError(
                "cannot resume: the sampler now gives another order than when the state was "
                "saved. Seed it for this epoch, or let shuffle= or weights= choose the rows"
            )
        self.first_batch = first_batch

    def save(self, seed: int | None, settings: dict[str, Any]) -> dict[str, Any]:
        values = VERSION, seed, self.epoch, self.done, self.first_batch, settings
        return dict(zip(_KEYS, values, strict=True))

    @classmethod
    def load(cls, state: Mapping[str, Any], settings: dict[str, Any]) -> "Progress":
        """Return the saved position, or raise if it means other batches under `settings`."""
        if not isinstance(state, Mapping) or not all(key in state for key in _KEYS):
            raise ValueError("state must be a result of SparseLoader.state_dict()")
        if state["version"] != VERSION:
            raise ValueError(f"the state has version {state['version']}; upgrade jitsparse")
        saved, done = state["settings"], state["done"]
        if done not in (0, saved["batches"]):
            if not saved["in_order"]:
                raise ValueError("cannot resume within an epoch that ran with in_order=False")
            for name, value in saved.items():
                if settings[name] != value:
                    raise ValueError(
                        f"cannot resume within an epoch: the state was saved with {name}={value}, "
                        f"but this loader has {name}={settings[name]}"
                    )
        elif done:  # the epoch is over, however many batches it would have now
            done = settings["batches"] or done
        return cls(state["epoch"], done, state["first_batch"])
