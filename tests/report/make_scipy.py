"""Writes scipy.json, the reference values for the report's statistics.

Run `python tests/report/make_scipy.py` with SciPy installed. The boundary is found by integration and
root-finding, and the ratio test from SciPy's distributions, so neither repeats the closed forms in Rust.
"""

import json
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import integrate, optimize, stats

ALPHA = 0.05
TUNED_FOR = 1000
RATIO_PRIOR = 100

Values = NDArray[np.float64]


def width(units: float) -> float:
    """The z-score at which a normal mixture of likelihood ratios reaches 1 / ALPHA."""
    log = -2 * math.log(ALPHA)
    spread = math.sqrt(units * (log + math.log(log + 1)) / TUNED_FOR)

    def excess(z: float) -> float:
        def ratio(shift: float) -> float:
            return math.exp(shift * z - shift**2 / 2) * float(stats.norm.pdf(shift, scale=spread))

        return math.log(integrate.quad(ratio, -30, 30, points=[0, z], epsrel=1e-12)[0] * ALPHA)

    return float(optimize.brentq(excess, 1, 15, xtol=1e-13))


def error(values: Values, share: bool) -> float:
    """The standard error, and what two more units at each end of the range add to it."""
    ends = np.array([0, 1] if share else [values.min(), values.max()])
    unseen = 2 * float(np.sum((ends - values.mean()) ** 2))
    return math.sqrt(stats.sem(values) ** 2 + unseen / (len(values) - 1) / len(values))


def means(arm: Values, baseline: Values, share: bool) -> dict[str, object]:
    margin = width(len(arm)) * error(arm, share)
    interval = [arm.mean() - margin, arm.mean() + margin]
    if not share and arm.min() >= 0:
        interval[1] += margin**2 / arm.mean()
    difference = arm.mean() - baseline.mean()
    joint = math.hypot(error(arm, share), error(baseline, share))
    reach = width(2 * stats.hmean([len(arm), len(baseline)])) * joint
    return {
        "share": share,
        "arm": arm.tolist(),
        "baseline": baseline.tolist(),
        "interval": np.clip(interval, 0, 1).tolist() if share else interval,
        "difference": [difference - reach, difference + reach],
        "detectable": reach + stats.norm.ppf(0.8) * joint,
    }


def ratio(units: list[int], weights: list[float]) -> dict[str, object]:
    shares = np.array(weights) / sum(weights)
    mixture = stats.dirichlet_multinomial.logpmf(units, RATIO_PRIOR * shares, sum(units))
    planned = stats.multinomial.logpmf(units, sum(units), shares)
    return {"arms": list(zip(units, weights, strict=True)), "p_value": min(1, math.exp(planned - mixture))}


def main() -> None:
    rng = np.random.default_rng(1)
    cases = {
        "means": [
            means(rng.normal(5, 2, 12).round(3), rng.normal(4, 1, 30).round(3), share=False),
            means(rng.lognormal(6, 1, 300).round(), rng.lognormal(6, 1, 80).round(), share=False),
            means(1e6 + rng.normal(0, 1, 40).round(3), 1e6 + rng.normal(1, 1, 40).round(3), share=False),
            means(rng.beta(2, 5, 150).round(2), rng.binomial(1, 0.4, 200).astype(float), share=True),
            means(np.zeros(100), np.ones(60), share=True),
        ],
        "ratios": [
            ratio([5000, 5000], [1, 1]),
            ratio([5150, 4850], [1, 1]),
            ratio([5500, 4500], [1, 1]),
            ratio([670, 330], [800, 200]),
            ratio([30, 0], [1, 1]),
            ratio([960, 2150, 6890], [1, 2, 7]),
            ratio([1_003_000, 997_000], [1, 1]),
        ],
    }
    Path(__file__).with_name("scipy.json").write_text(json.dumps(cases, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
