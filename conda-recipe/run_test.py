"""conda-build runs this, and so the README's example, in the installed package's environment."""

import re
from pathlib import Path

exec(re.findall(r"(?s)```python\n(.*?)```", Path("README.md").read_text("utf-8"))[0])
