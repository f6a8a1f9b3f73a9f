"""What every density family must do."""

import functools
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jbayes as jb
from tests.conftest import ROOT
from tests.families import FAMILIES, NAMES, PRIORS, log_likelihood, model_of

PATTERNS = np.array(list(itertools.product([False, True], repeat=4)) * 2)
every_family = pytest.mark.parametrize("name", NAMES)


@functools.cache
def sample(name):
    with jax.enable_x64(True):
        return tuple(map(np.asarray, jax.jit(lambda key: model_of(name).sample(key, 30_000))(jax.random.key(0))))


@every_family
def test_likelihoods_equal_scipy(name):
    model, x = model_of(name), sample(name)[0][:40]
    expected = log_likelihood(name, x)
    posterior = special.softmax(expected + np.log(PRIORS), axis=1)
    assert_allclose(model.log_likelihood(x), expected, rtol=1e-9, atol=1e-9)
    assert_allclose(model.posterior(x.astype(np.float32)), posterior, atol=1e-4)
    assert_allclose(jax.jit(jax.vmap(jb.Classifier.posterior, (None, 0)))(model, x), posterior, atol=1e-4)


@every_family
def test_missing_features_are_integrated_out(name):
    model, x = model_of(name), sample(name)[0][: len(PATTERNS)]
    expected, holed = log_likelihood(name, x, PATTERNS), np.where(PATTERNS, x, np.nan)
    scores = jb.score(model, holed, ["log_likelihood", "posterior", "n_missing"])
    assert_allclose(scores.log_likelihood, expected, rtol=1e-9, atol=1e-9)
    assert_allclose(scores.posterior[0], PRIORS)
    assert_array_equal(scores.n_missing, (~PATTERNS).sum(1))
    assert_allclose(model.log_likelihood(jnp.asarray(holed), observed=PATTERNS), expected, rtol=1e-4, atol=1e-4)
    kept = np.array([True, False, True, True])
    assert_allclose(model.subset(list("dac")).log_likelihood(x[:, [3, 0, 2]]), log_likelihood(name, x, kept), atol=1e-9)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_plain_formula_equals_scipy_and_the_kernel(name, x64):
    density, x = FAMILIES[name][0], sample(name)[0][: len(PATTERNS)]
    plain = jax.jit(density.log_prob)
    assert_allclose(plain(np.where(PATTERNS, x, np.nan), PATTERNS), log_likelihood(name, x, PATTERNS), atol=1e-9)
    # Some of these rows are outside a discrete family's support.
    awkward = np.vstack([x, x + 0.5, -x])
    assert_allclose(plain(awkward), model_of(name).log_likelihood(awkward), atol=1e-9)
    with pytest.raises(ValueError, match="4 feature"):
        density.log_prob([1.0])


@pytest.mark.parametrize("shared", [True, False])
def test_independent_gaussians_have_exact_errors(shared, x64):
    rng = np.random.default_rng(0)
    means, variances, cov = rng.normal(size=(2, 3)), np.array([[1.0], [3.0]]), np.array([[2, 0.8], [0.8, 1]])

    def joined(means):
        single = jb.Gaussian(means[:, 1:2], [[1.0]]) if shared else jb.DiagonalGaussian(means[:, 1:2], variances)
        return jb.Classifier(jb.Independent([jb.Gaussian(means[:, ::-2], cov), single], [[2, 0], [1]]))

    def whole(means):
        full = [[[1, 0, 0.8], [0, 1 if shared else variance, 0], [0.8, 0, 2]] for (variance,) in variances]
        return jb.Classifier(jb.Gaussian(means, full[0] if shared else full))

    assert jb.analyze(joined(means)).error == pytest.approx(jb.analyze(whole(means)).error, rel=1e-12)
    assert jb.select_features(joined(means), 2).scores == pytest.approx(jb.select_features(whole(means), 2).scores)
    if shared:
        assert_allclose(
            *(jax.jit(jax.grad(lambda means, build=b: jb.snr(build(means))))(means) for b in (joined, whole))
        )
    with pytest.raises(jb.NoExactFormError):
        jb.analyze(model_of("independent"))


@every_family
def test_samples_are_calibrated(name):
    """The labels of a right sampler are as frequent as the posteriors say, wherever the rows fall."""
    x, y = sample(name)
    posterior = model_of(name).posterior(x)
    for chosen in (posterior[:, 0] > 0.3, posterior[:, 2] > 0.6, abs(x[:, 0]) >= 1):
        expected = posterior[chosen]
        spread = np.sqrt((expected * (1 - expected)).sum(0))
        assert (abs(np.bincount(y[chosen], minlength=3) - expected.sum(0)) < 4.5 * spread).all()


@every_family
def test_saved_files_open_and_round_trip(name, tmp_path, cli):
    model = model_of(name)
    jb.save(model, "model")
    released = sorted(ROOT.glob(f"tests/models/*/{name}.jbayes"))
    assert released
    for loaded in map(jb.load, ["model", *released]):
        assert jax.tree.structure(loaded) == jax.tree.structure(model)
        jax.tree.map(functools.partial(assert_allclose, rtol=1e-12), loaded, model)
    assert type(model.density).__name__ in cli("show", "model").out

    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
        return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)

    shown = cli("show", "model", "--json").json
    (tmp_path / "model.toml").write_text("\n".join(f"{key} = {toml(value)}" for key, value in shown.items() if value))
    jax.tree.map(assert_array_equal, jb.load("model.toml"), model)


@every_family
@pytest.mark.slow
def test_any_free_parameters_give_a_valid_model(name, x64):
    model, (x, y) = model_of(name), sample(name)
    params, build = jb.unconstrain(model)
    jax.tree.map(assert_allclose, build(params), model)
    rng = np.random.default_rng(0)
    wild = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape) * 100, params)
    assert np.isfinite(build(wild).log_posterior(x[:10])).all()

    def loss(params):
        return build(params).log_posterior(x[:8], observed=PATTERNS[8:16])[np.arange(8), y[:8]].sum()

    step = jax.tree.map(lambda leaf: leaf * 1e-8, wild)
    slope = sum(map(np.vdot, jax.tree.leaves(jax.jit(jax.grad(loss))(params)), jax.tree.leaves(step)))
    assert slope == pytest.approx((loss(step) - loss(jax.tree.map(np.negative, step))) / 2, rel=1e-5)


@pytest.mark.parametrize("spread", [1, 1000])
@pytest.mark.parametrize("name", ["mixture", "student"])
def test_float32_with_offsets_and_correlations(name, spread):
    mixing = np.linalg.cholesky(0.9999 + 0.0001 * np.eye(4)) * np.logspace(-6, 6, 4)[:, None]
    given = FAMILIES[name][0].arguments()
    shape = "cov" if name == "mixture" else "scale"
    moved = {"means": (given["means"] + 1e4) @ mixing.T, shape: mixing @ given[shape] @ mixing.T}
    model = jb.Classifier(type(FAMILIES[name][0])(**given | moved))
    x = ((sample(name)[0] * spread + 1e4) @ mixing.T).astype(np.float32)
    assert_allclose(model.posterior(x), model.posterior(x.astype(np.float64)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("density", "rows", "likelihoods"),
    [
        (jb.Bernoulli([[0, 1], [0.5, 0.5]]), [[0, 1], [1, 1], [2, 1]], [[1, 0.25], [0, 0.25], [0, 0]]),
        (jb.Poisson([[0], [1]]), [[0], [1], [-1], [0.5]], [[1, 1 / np.e], [0, 1 / np.e], [0, 0], [0, 0]]),
        (jb.Multinomial([[1, 0], [0.5, 0.5]]), [[2, 0], [1, 1], [-1, 0]], [[1, 0.25], [0, 0.5], [0, 0]]),
        (jb.Categorical([[[1, 0], [0.5, 0.5]]]), [[0], [1], [2], [0.5]], [[1, 0.5], [0, 0.5], [0, 0], [0, 0]]),
    ],
)
def test_zero_probabilities_and_impossible_rows(density, rows, likelihoods):
    model = jb.Classifier(density)
    assert_allclose(np.exp(model.log_likelihood(rows)), likelihoods)
    assert_array_equal(model.decide(rows), [0, 1] + [jb.INVALID] * (len(rows) - 2))


def test_typicality_is_the_tail_of_the_distance():
    x = sample("qda")[0][:20] * 2
    density, kept = FAMILIES["student"][0], [0, 2, 3]
    deviations = x[:, None, kept] - density.means[:, kept]
    squared = np.einsum("nci,cij,ncj->nc", deviations, np.linalg.inv(density.scale[:, kept][:, :, kept]), deviations)
    observed = np.array([True, False, True, True])
    assert_allclose(model_of("qda").typicality(x, observed=observed), stats.chi2.sf(squared, 3).max(1))
    assert_allclose(model_of("student").typicality(x, observed=observed), stats.f.sf(squared / 3, 3, density.df).max(1))
    with pytest.raises(ValueError, match="needs Gaussian"):
        model_of("poisson").typicality(x)


def test_many_levels_are_drawn_by_their_probabilities():
    p = np.random.default_rng(0).dirichlet(np.full(70, 5), 2) * (np.arange(70) % [[3], [5]] > 0)
    p /= p.sum(1, keepdims=True)
    y = np.arange(40_000) % 2
    drawn = np.asarray(jax.jit(jb.Categorical([p]).sample)(jax.random.key(0), y), int)[:, 0]
    counts = np.array([np.bincount(drawn[y == j], minlength=70) for j in (0, 1)])
    assert (abs(counts - 20_000 * p) <= 4 * np.sqrt(20_000 * p)).all()


def test_a_marginal_lists_its_own_rows():
    p = np.array([[0.1, 0.3, 0.5], [0.7, 0.4, 0.2]])
    assert jb.Marginal(jb.Bernoulli(p), [2, 0]).support().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert not jb.Marginal(jb.Multinomial([[0.2, 0.3, 0.5]], 3), [0, 1]).offers("support")


def test_outliers_are_rejected(fish):
    x = [[4.0], [4 - 3.2], [4 - 3.4], [np.inf], [30.0]]
    assert_array_equal(fish.decide(x, outlier_level=0.001), [0, 0, 2, jb.INVALID, 2])
    scores = jb.score(fish.replace(reject_cost=None), [*x, [5.3], [np.nan]], outlier_level=0.001)
    assert scores.action.tolist() == ["salmon", "salmon", "reject", None, "reject", "sea bass", "sea bass"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jb.Bernoulli([[0.5, 1.2]]), r"p\[0, 1\] is 1.2"),
        (lambda: jb.Poisson([[-1]]), "must not be negative"),
        (lambda: jb.Multinomial([[0.5, 0.2]]), r"sum of p\[0\] is 0.7"),
        (lambda: jb.Categorical([[[1]], [[1], [1]]]), "shapes"),
        (lambda: jb.Categorical([[[0.5, 0.5]]], [["a"]]), r"levels\[0\] has 1 names"),
        (lambda: jb.StudentT([[0]], [[1]], 0), "df is 0"),
        (lambda: jb.StudentT([[0]], [[-1]], 3), r"scale\[0, 0\] is -1"),
        (lambda: jb.GaussianMixture([[1]], [[0]], [[1]]), "shapes"),
        (lambda: jb.KernelDensity([[[0]]], 0), "bandwidth is 0"),
        (lambda: jb.Marginal(jb.Transformed(jb.Poisson([[1]]), jb.Projection([[1], [2]])), [0]), "no `observed` mask"),
        (lambda: jb.Independent([jb.Poisson([[1]]), jb.Poisson([[1], [2]])]), "same"),
        (lambda: jb.Independent([jb.Poisson([[1]])] * 2, [[0], [0]]), "share out 0 to 1"),
    ],
)
def test_bad_parameters(build, message):
    with pytest.raises(ValueError, match=message):
        build()
