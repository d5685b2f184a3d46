"""Random numbers that fuse with the code that uses them, and are the same on every device.

`default_rng(seed)` gives a generator. The other functions draw from a default one, which `seed` restarts,
`get_state` copies and `set_state` takes back to such a copy.
"""

import typing as _typing

from numpy.random import SeedSequence

from fusile import _missing, _stored_names
from fusile.random._generator import Generator, RandomState, default_rng

__all__ = [
    "Generator",
    "RandomState",
    "SeedSequence",
    "beta",
    "binomial",
    "bytes",
    "chisquare",
    "choice",
    "default_rng",
    "dirichlet",
    "exponential",
    "f",
    "gamma",
    "geometric",
    "get_state",
    "gumbel",
    "laplace",
    "logistic",
    "lognormal",
    "multinomial",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "pareto",
    "permutation",
    "poisson",
    "power",
    "rand",
    "randint",
    "randn",
    "random",
    "random_sample",
    "rayleigh",
    "seed",
    "set_state",
    "shuffle",
    "standard_cauchy",
    "standard_exponential",
    "standard_gamma",
    "standard_normal",
    "standard_t",
    "triangular",
    "uniform",
    "weibull",
]

_default = RandomState()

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
laplace = _default.laplace
logistic = _default.logistic
lognormal = _default.lognormal
multinomial = _default.multinomial
multivariate_normal = _default.multivariate_normal
negative_binomial = _default.negative_binomial
normal = _default.normal
pareto = _default.pareto
permutation = _default.permutation
poisson = _default.poisson
power = _default.power
rand = _default.rand
randint = _default.randint
randn = _default.randn
random = _default.random
random_sample = _default.random_sample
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
weibull = _default.weibull

_stored_names.publish(__name__, globals(), __all__)

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        raise AttributeError(_missing.explain(name, "random"))
