"""Bridge sampling.

`api` reads the call, and `pipeline` runs the stages that `methods` lists, as `policy`
decides. A `stage` bridges to one proposal, by the sampler in `direct` or in `annealed`.
"""

from .api import bridge
from .methods import Method

__all__ = ["Method", "bridge"]
