"""A test of whether draws follow a distribution."""

import torch

# Pearson's statistic passes this with a chance below 1e-7.
SIGMAS = 5.5


def assert_follows(draws, probabilities):
    probabilities = torch.as_tensor(probabilities, dtype=torch.float64).cpu().flatten()
    counts = torch.as_tensor(draws).cpu().bincount(minlength=len(probabilities)).double()
    assert counts[probabilities == 0].sum() == 0, "an impossible outcome was drawn"
    expected = probabilities * counts.sum()
    # Rare outcomes are pooled, or the statistic would not be chi-squared.
    common = expected >= 10
    counts, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (counts, expected))
    statistic = ((counts - expected).square() / expected.clamp(min=10)).sum()
    freedom = len(counts)
    limit = freedom * (1 - 2 / (9 * freedom) + SIGMAS * (2 / (9 * freedom)) ** 0.5) ** 3
    assert statistic < limit, (
        f"the draws are biased: chi-squared is {statistic:.0f}, over {limit:.0f}"
    )
