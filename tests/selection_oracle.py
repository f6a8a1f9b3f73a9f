"""Feature search by brute force, from the definitions."""

import itertools

import numpy as np
from scipy import stats

import jbayes as jb

LOWER_IS_BETTER = ("pairwise_error", "error")


def score(model, subset, criterion):
    """The criterion of a Gaussian classifier's features."""
    means, cov, priors = model.density.means[:, subset], model.density.cov, model.priors
    own = np.broadcast_to(cov, (len(means), *cov.shape[-2:]))[:, subset][:, :, subset]
    deviations = np.sqrt(np.diagonal(own[0]))
    means, own = means / deviations, own / deviations / deviations[:, None]
    if criterion == "error" and cov.ndim == 3:
        return float(jb.bayes_error(jb.Classifier(jb.Gaussian(means, own), priors=priors)))
    values = []
    for i, j in itertools.combinations(range(len(means)), 2):
        gap = means[j] - means[i]
        if criterion in ("snr", *LOWER_IS_BETTER):
            snr = np.sqrt(gap @ np.linalg.solve(np.tensordot(priors, own, 1), gap)) / 2
            if criterion == "snr":
                values.append(snr)
                continue
            shift = np.log(priors[i] / priors[j]) / (2 * snr)
            values.append(priors[[i, j]] @ stats.norm.sf([snr + shift, snr - shift]))
        else:
            middle = (own[i] + own[j]) / 2
            volumes = np.linalg.slogdet([middle, own[i], own[j]])[1]
            values.append(gap @ np.linalg.solve(middle, gap) / 8 + volumes @ [0.5, -0.25, -0.25])
    if criterion == "jeffries_matusita":
        return np.mean(2 * (1 - np.exp(-np.array(values))))
    return sum(values) if criterion in LOWER_IS_BETTER else min(values)


def allowed(n, k, include=(), exclude=(), groups=()):
    for subset in itertools.combinations(range(n), k):
        chosen = set(subset)
        whole = all(chosen >= set(group) or not chosen & set(group) for group in groups)
        if whole and chosen >= set(include) and not chosen & set(exclude):
            yield list(subset)


def ranked(model, subsets, criterion="snr", top=1):
    """The best subsets and their scores. Ties keep the order given."""
    subsets = list(subsets)
    scores = np.array([score(model, subset, criterion) for subset in subsets])
    keys = np.array([float(f"{value:.10e}") for value in scores]) * (1 if criterion in LOWER_IS_BETTER else -1)
    best = np.argsort(keys, kind="stable")[:top]
    return [subsets[index] for index in best], scores[best]


def random_classes(rng, n, n_classes=2, shared=True, least_eigenvalue=0.05, decades=0):
    """Correlated classes with unequal priors, and units that span `decades` each way."""
    units = 10.0 ** rng.uniform(-decades, decades, n)
    basis = np.linalg.qr(rng.normal(size=(n, n)))[0]
    root = basis * np.sqrt(np.geomspace(least_eigenvalue, 1, n))
    roots = [
        root @ (np.eye(n) + (0 if shared else 0.4 / np.sqrt(n)) * rng.normal(size=(n, n))) for _ in range(n_classes)
    ]
    cov = np.array([each @ each.T for each in roots]) * units * units[:, None]
    means = rng.normal(size=(n_classes, n)) @ root.T * 0.5 * units
    return jb.Classifier(jb.Gaussian(means, cov[0] if shared else cov), priors=rng.dirichlet([5] * n_classes))


def chain(n, gaps, correlation=0.7):
    """Two classes whose features are correlated by `correlation` ** |i - j|."""
    cov = correlation ** abs(np.subtract.outer(np.arange(n), np.arange(n)))
    return jb.Classifier(jb.Gaussian([np.zeros(n), np.broadcast_to(gaps, n)], cov))
