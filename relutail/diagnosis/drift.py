"""Whether a mean that the replicas share explains the paper's estimate."""

import math

from relutail.tails.block_sum import BlockSum

_CHANCE_DRIFT = 11  # replicas × drift passes this once in 1,000 with no mean, and less at d > 1


def drift_remarks(paper: BlockSum, replicas: int, k1: int) -> list[str]:
    if math.isnan(paper.alpha):
        return [
            "The block sums give no α: a replica's error is exactly 0, or the sums do not grow."
        ]
    if not (paper.alpha_centred > paper.alpha + 0.05 and paper.alpha_centred > paper.alpha_high):
        return []
    if not _has_a_mean(paper, replicas, k1):
        return []
    if paper.alpha_centred > 1.9:
        return [
            "Drift, not a heavy tail, explains this α: the replicas share a mean, and without it "
            "α is about 2, as for a Gaussian."
        ]
    return ["Drift explains part of this α: the replicas share a mean, and without it α is higher."]


def _has_a_mean(paper: BlockSum, replicas: int, k1: int) -> bool:
    """Centring also lifts the α of a heavy tail with no mean: it shifts every replica by a share
    of the largest. So the drift must be beyond chance, or explain half the rise in a Gaussian."""
    if replicas * paper.drift > _CHANCE_DRIFT:
        return True
    excess = max(paper.drift - 1 / replicas, 0)
    explained = math.log1p((k1 - 1) * excess) / (2 * math.log(k1))
    return explained > (1 / paper.alpha - 1 / paper.alpha_centred) / 2
