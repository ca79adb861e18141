"""A cheap look at the keys. It steers the choice of method, and never the result."""

import numpy as np

LARGEST_SAMPLE = 1 << 14
MOST_HASHED = 1 << 21  # keys; a larger table misses the cache more than a sort does


def sample_positions(n: int) -> np.ndarray:
    """Return one position in each of many equal stretches of `range(n)`."""
    count = min(max(n // 64, 1), LARGEST_SAMPLE)
    stretch = n // count
    return np.arange(count) * stretch + np.random.default_rng(0).integers(0, stretch, count)


def hash_bits(sample: np.ndarray, most: int) -> int | None:
    """Return log2 of a hash table's size, if the input seems to have at most `most` keys."""
    repeats = np.unique(sample, return_counts=True)[1]
    once, twice = int((repeats == 1).sum()), int((repeats == 2).sum())
    estimate = len(repeats) + once * (once - 1) // (2 * (twice + 1))  # Chao's estimator
    if estimate > min(most, MOST_HASHED):
        return None
    return max((4 * estimate).bit_length(), 12)
