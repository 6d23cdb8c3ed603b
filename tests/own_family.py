"""The family that docs/own-canonicalizer.md shows, so that the guide is held to the contract."""

import re
from pathlib import Path

GUIDE = Path(__file__).parents[1] / "docs" / "own-canonicalizer.md"

exec(re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1])
