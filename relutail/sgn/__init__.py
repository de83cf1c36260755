"""Is the noise in SGD's gradients Gaussian? The tests of Panigrahi et al. (2019).

`probe` tests any JAX model as it stands. `study` trains and tests one of the paper's networks,
and needs the `sgn` extra.
"""

from relutail.sgn.protocol import Probe
from relutail.sgn.studies import study
from relutail.sgn.user_model import probe

__all__ = ["Probe", "probe", "study"]
