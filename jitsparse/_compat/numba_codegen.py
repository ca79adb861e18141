"""Numba's internal names for generating LLVM code. No kernel compiles without them.

So unlike torch's private names they have no fallback, and the package requires a tested Numba.
"""

from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.callconv import RETCODE_OK
from numba.core.ccallback import CFunc
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.np.arrayobj import populate_array

__all__ = [
    "RETCODE_OK",
    "BaseContext",
    "CFunc",
    "Signature",
    "TypingContext",
    "cgutils",
    "populate_array",
]
