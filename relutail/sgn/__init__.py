"""Is the noise in SGD's gradients Gaussian? The tests of Panigrahi et al. (2019).

`probe` tests any JAX model as it stands. `study` trains and tests one of the paper's networks,
and needs the `sgn` extra.
"""

from relutail.sgn.measuring import Probe
from relutail.sgn.probing import probe
from relutail.sgn.studies import study

__all__ = ["Probe", "probe", "study"]
