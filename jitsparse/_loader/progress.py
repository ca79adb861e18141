"""Which pass a loader runs next, how far the last one has come, and the saved form of that."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist

from jitsparse._runtime.arguments import as_integer

VERSION = 1
_KEYS = ("version", "seed", "epoch", "done", "first_batch", "settings")


@dataclass
class Position:
    """A place within an epoch. Each pass owns one."""

    epoch: int
    done: int = 0  # batches delivered
    # If the user's sampler chooses the rows: a checksum of its first batch, and its own epoch.
    first_batch: int | None = None
    sampler_epoch: int | None = None
    previews: int = 0  # the epochs from here on that iterating over `loader.sampler` has shown

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> "Position":
        """Return the position that a loader's state holds."""
        return cls(state["epoch"], state["done"], state["first_batch"], state.get("sampler_epoch"))

    def check_order(self, first_batch: int) -> None:
        """Note how the epoch begins, and raise if it began otherwise before it was saved."""
        if self.done and self.first_batch not in (None, first_batch):
            raise ValueError(
                "cannot resume: the sampler now gives another order than when the state was "
                "saved. Seed it for this epoch, or let shuffle= or weights= choose the rows"
            )
        self.first_batch = first_batch


class Progress:
    """All that changes as a loader is used. A loader that a framework rebuilds shares it."""

    def __init__(self, seed: int | None = None, generator: torch.Generator | None = None) -> None:
        self.seed = None if seed is None else as_integer(seed, "seed") % 2**64
        self.seed_is_fixed = seed is not None
        self.generator = generator
        self.upcoming = Position(0)
        self.latest: Position | None = None  # of the unfinished pass that delivered last
        #: The epochs that a restarted framework has not counted. None just after loading.
        self._head_start: int | None = 0

    def draw_seed(self) -> int:
        """Return the seed, which is taken from torch at first use unless it was given."""
        if self.seed is None:
            device = "cpu" if self.generator is None else self.generator.device
            self.seed = int(torch.randint(2**63 - 1, (), generator=self.generator, device=device))
        return self.seed

    def agree_on_seed(self) -> None:
        """Take rank 0's seed: ranks that shuffled differently would overlap. All must call this."""
        if dist.is_available() and dist.is_initialized():
            seed = [self.draw_seed()]
            # NCCL would use the current GPU, which is the same on all ranks until the user sets it.
            has_gloo = "gloo" in dist.get_backend_config()
            on_host = None if has_gloo else dist.new_group(backend="gloo")
            dist.broadcast_object_list(seed, group=on_host)
            if on_host is not None:
                dist.destroy_process_group(on_host)
            self.seed = seed[0]

    def begin(self) -> Position:
        """Hand the upcoming position to a pass, and count on."""
        self.latest = self.upcoming
        self._head_start = self._head_start or 0
        self.upcoming = Position(self.latest.epoch + 1, sampler_epoch=self.latest.sampler_epoch)
        return self.latest

    def advance(self, position: Position, batches: int) -> None:
        position.done += batches
        self.latest = position

    def finish(self, position: Position) -> None:
        if self.latest is position:
            self.latest = None

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass run `epoch`. A loaded position within that epoch stays."""
        if self._head_start is not None or epoch != self.upcoming.epoch:
            self._head_start = 0
        self._go_to(epoch)

    def follow(self, count: int) -> None:
        """Follow a framework's count of the epochs.

        Fabric counts from 0 in each process. So a count that lags behind a loaded position means
        that position, and later counts go on from there.
        """
        count = as_integer(count, "epoch", 0)
        if self._head_start is None:
            self._head_start = max(self.upcoming.epoch - count, 0)
        self._go_to(count + self._head_start)

    def _go_to(self, epoch: int) -> None:
        if epoch != self.upcoming.epoch:
            self.upcoming = Position(epoch, sampler_epoch=self.upcoming.sampler_epoch)
        self.upcoming.previews = 0
        self.latest = None

    def save(self, settings: dict[str, Any]) -> dict[str, Any]:
        position = asdict(self.latest or self.upcoming)
        del position["previews"]
        return {"version": VERSION, "seed": self.seed, **position, "settings": settings}

    def load(self, state: Mapping[str, Any], settings: dict[str, Any]) -> None:
        """Go to a saved position, or raise if it means other batches under `settings`."""
        if not isinstance(state, Mapping) or not all(key in state for key in _KEYS):
            raise ValueError("state must be a result of SparseLoader.state_dict()")
        if state["version"] != VERSION:
            raise ValueError(f"the state has version {state['version']}; upgrade jitsparse")
        saved, done = state["settings"], state["done"]
        if done not in (0, saved["batches"]):
            if not saved["in_order"]:
                raise ValueError("cannot resume within an epoch that ran with in_order=False")
            for name, value in settings.items():
                if saved.get(name) != value:
                    raise ValueError(
                        "cannot resume within an epoch: the state was saved with "
                        f"{name}={saved.get(name)}, but this loader has {name}={value}"
                    )
        elif done:  # the epoch is over, however many batches it would have now
            done = settings["batches"] or done
        self.go_to_saved({**state, "done": done})

    def go_to_saved(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, which is known to fit the loader."""
        self.upcoming = Position.of(state)
        self.latest = None
        self._head_start = None
        if state["seed"] is not None:
            self.seed = state["seed"]
            self.seed_is_fixed = True
