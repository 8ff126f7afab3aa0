"""Comparing pytrees with tolerances that follow the dtype, and settings that last for one test.

| Module | Its job |
|---|---|
| `_compare` | `assert_close` |
| `_settings` | The tolerances and the default dtype in force |
"""

from splitstep.testing._compare import assert_close
from splitstep.testing._settings import default_dtype, tolerance

__all__ = ["assert_close", "default_dtype", "tolerance"]
