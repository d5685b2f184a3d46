"""Random numbers that fuse with the code that uses them, and are the same on every device.

`default_rng(seed)` gives a generator. The other functions draw from a default one, which `seed` restarts,
`get_state` copies and `set_state` takes back to such a copy.
"""

import typing as _typing

from numpy.random import MT19937 as MT19937
from numpy.random import PCG64 as PCG64
from numpy.random import PCG64DXSM as PCG64DXSM
from numpy.random import SFC64 as SFC64
from numpy.random import BitGenerator as BitGenerator
from numpy.random import Philox as Philox
from numpy.random import SeedSequence as SeedSequence

from fusile._missing import explain as _explain
from fusile._stored_names import publish as _publish
from fusile.random._generator import *  # noqa: F403
from fusile.random._generator import RandomState as _RandomState

_default = _RandomState()

beta = _default.beta
binomial = _default.binomial
bytes = _default.bytes
chisquare = _default.chisquare
choice = _default.choice
dirichlet = _default.dirichlet
exponential = _default.exponential
f = _default.f
gamma = _default.gamma
geometric = _default.geometric
get_state = _default.get_state
gumbel = _default.gumbel
hypergeometric = _default.hypergeometric
laplace = _default.laplace
logistic = _default.logistic
lognormal = _default.lognormal
logseries = _default.logseries
multinomial = _default.multinomial
multivariate_normal = _default.multivariate_normal
negative_binomial = _default.negative_binomial
noncentral_chisquare = _default.noncentral_chisquare
noncentral_f = _default.noncentral_f
normal = _default.normal
pareto = _default.pareto
permutation = _default.permutation
poisson = _default.poisson
power = _default.power
rand = _default.rand
randint = _default.randint
randn = _default.randn
random = _default.random
random_integers = _default.random_integers
random_sample = ranf = sample = _default.random_sample
rayleigh = _default.rayleigh
seed = _default.seed
set_state = _default.set_state
shuffle = _default.shuffle
standard_cauchy = _default.standard_cauchy
standard_exponential = _default.standard_exponential
standard_gamma = _default.standard_gamma
standard_normal = _default.standard_normal
standard_t = _default.standard_t
triangular = _default.triangular
uniform = _default.uniform
vonmises = _default.vonmises
wald = _default.wald
weibull = _default.weibull
zipf = _default.zipf

if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
    _publish(__name__, globals(), __all__)

    def __getattr__(name):
        raise AttributeError(_explain(name, "random"))
