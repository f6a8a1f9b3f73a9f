import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jbayes as jb
from jbayes.densities import random_numbers
from jbayes.engine import plan
from jbayes.evaluation.comparison import compare, is_within
from jbayes.evaluation.report import bounded_interval
from jbayes.evaluation.simulation import discontinuities, units
from tests.error_oracles import diagonal, quick_jit
from tests.families import FAMILIES
from tests.oracles import random_model

KEY = jax.random.key(0)
METHODS = ["count", "conditional", "importance"]


def with_error(p, **options):
    return jb.Classifier(jb.Gaussian([[0.0], [2 * stats.norm.isf(p)]], [[1.0]]), **options)


def assert_agree(simulated, exact):
    for name in ("error", "risk", "action_rates", "confusion"):
        parts = map(np.ravel, (getattr(exact, name), *getattr(simulated, name)))
        for value, *estimate in zip(*parts, strict=True):
            assert is_within(value, jb.Estimate(*estimate), widths=2.5), (name, value, estimate)


class Laplace:
    """Two classes at 0 and 2, whose Bayes error is exp(-1) / 2."""

    n_classes, n_features = 2, 1

    def log_prob(self, x):
        return -abs(x - np.array([0, 2])) - np.log(2)

    def sample(self, key, y):
        return (2 * y + jax.random.laplace(key, y.shape))[:, None]


class Boxes(Laplace):
    def log_prob(self, x):
        return jnp.where(abs(x - np.array([0, 2])) < 1, -np.log(2), -jnp.inf)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("n_classes", "d"), [(2, 2), (3, 1)])
@pytest.mark.filterwarnings("ignore:50,000 samples are too few")
@pytest.mark.slow
def test_random_problems_agree_with_exact(method, n_classes, d):
    for seed in range(20):
        loss = np.random.default_rng(seed).uniform(-0.3, 0.3, (n_classes, n_classes)) + 1 - np.eye(n_classes)
        model = random_model("qda", n_classes, d, seed, apart=1 + seed, loss=loss, reject_cost=0.35)
        density = jb.Gaussian(model.density.means + 0.3, model.density.cov[::-1] * 0.8)
        truth = jb.Classifier(density, priors=model.priors[::-1])
        assert_agree(
            jb.simulate(jax.random.key(seed), model, 50_000, truth=truth, method=method), jb.analyze(model, truth)
        )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_intervals_cover_in_a_sweep_of_keys_and_models(method):
    def run(snr, key):
        return jb.simulate(key, jb.Classifier(jb.Gaussian([[-snr], [snr]], [[1.0]])), 500, method=method).log_error

    p = np.array([[0.1], [3e-7], [1e-50]])
    logs = quick_jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))(
        stats.norm.isf(p[:, 0]), jax.random.split(KEY, 1000)
    )
    assert (np.mean((logs.low <= np.log(p)) & (np.log(p) <= logs.high), 1) >= 0.93).all()
    seen = 3 if method == "importance" else 1
    assert_allclose(np.exp(logs.value - np.log(p)).mean(1)[:seen], 1, rtol=0.03)


@pytest.mark.parametrize("method", ["count", "conditional"])
@pytest.mark.filterwarnings("ignore:1,000 samples are too few")
def test_what_was_not_seen_is_not_ruled_out(method):
    for p in (3e-7, 1e-300):
        error = jb.simulate(KEY, with_error(p), 1000, method=method).error
        assert error.low <= p < error.high


@pytest.mark.parametrize("method", ["count", "conditional"])
def test_a_costly_class_that_was_never_drawn(method):
    model = with_error(0.1, priors=[1 - 1e-7, 1e-7], loss=[[0, 1e6], [1, 0]])
    risk = jb.simulate(KEY, model, 1000, method=method).risk
    assert risk.low <= jb.analyze(model).risk <= risk.high
    assert jb.simulate(KEY, model.replace(priors=[1, 0]), 1000, method=method).risk.high < 0.01


def test_a_costly_class_that_has_no_rows():
    model = with_error(0.1, priors=[1, 0], loss=[[0, 1e6], [1, 0]])
    rows = {"x": np.zeros(1000), "cost": np.full(1000, 1e6), "y": np.zeros(1000, int)}
    most = 1e6 * stats.binomtest(0, 1000).proportion_ci().high
    model = model.replace(features=["x"])
    assert_allclose(jb.evaluate(model, rows, "y").risk.high, most)
    assert_allclose(
        jb.evaluate(model, rows, "y", policy={"loss": {0: {0: 0, 1: {"column": "cost"}}, 1: {0: 1, 1: 0}}}).risk.high,
        most,
    )
    assert jb.evaluate(model.replace(loss=[[0, np.inf], [1, 0]]), rows, "y").risk.high == np.inf
    assert jb.evaluate(model, rows, "y", priors=[1, 0]).risk.high < 0.01


def test_the_bounded_interval_is_exact_for_counts():
    for hits in (0, 1, 17, 50):
        share = hits / 50
        assert_allclose(bounded_interval(share, share * (1 - share), 50), stats.binomtest(hits, 50).proportion_ci())


@pytest.mark.parametrize(
    ("means", "error"),
    [
        (np.pad([[1.5, 1.5], [-1.5, -1.5], [1.5, -1.5], [-1.5, 1.5]], ((0, 0), (0, 2))), 0.12915120039633843),
        (8 * np.eye(4), 2.3107306105070044e-08),
    ],
)
@pytest.mark.slow
def test_published_four_class_problems(means, error):
    report = jb.simulate(KEY, jb.Classifier(jb.Gaussian(means, np.eye(4))), 10**6)
    assert abs(report.error.value - error) < 4 * report.error.stderr < 0.01 * error


def test_rtol_stops_early_however_rare_the_error():
    seen = []
    report = jb.simulate(KEY, with_error(1e-100), 1e10, rtol=0.01, on_progress=seen.append)
    assert seen[-1] == report.n < 10**6
    assert 0.99 * report.error.value <= report.error.low < report.error.high <= 1.01 * report.error.value
    assert report.error.value == pytest.approx(1e-100, rel=0.02, abs=0)


@pytest.mark.slow
def test_a_rule_that_is_too_cautious_still_has_its_rare_errors_found():
    # It never rejects, and has the shapes of the random problems.
    cov = np.array([[[1, 0.1], [0.1, 1]], [[2, 0], [0, 0.5]]])
    model = jb.Classifier(jb.Gaussian([[0, 0], [9, 5]], cov), reject_cost=0.6)
    truth = jb.Classifier(jb.Gaussian([[0, 0], [9, 5]], cov / 10))
    error, exact = jb.simulate(KEY, model, 10**5, truth=truth).error, jb.analyze(model, truth).error
    assert abs(error.value - exact) < 4 * error.stderr < 0.1 * exact < 1e-40


@pytest.mark.parametrize("method", ["count", "auto"])
def test_any_density_that_can_be_sampled(method):
    error = jb.simulate(KEY, jb.Classifier(Laplace()), 10**5, method=method).error
    assert abs(error.value - np.exp(-1) / 2) < 4 * error.stderr < 0.006


class Waits(jb.Family):
    """Exponentials of these `means`, whose sampler takes them from `drawn`."""

    means: jax.Array
    drawn: jax.Array

    def log_prob(self, x):
        return jax.scipy.stats.expon.logpdf(x, scale=self.means).sum(1)

    def sample(self, key, y):
        return jnp.asarray(self.drawn)[y] * jax.random.exponential(key, (len(y), 1))


def test_a_sampler_that_disagrees_with_its_density_is_refused():
    means, cut = np.array([[1.0], [5.0]]), np.log(5) / 0.8
    right = jb.simulate(KEY, jb.Classifier(Waits(means, means)), 10**6).error
    assert is_within((np.exp(-cut) - np.expm1(-cut / 5)) / 2, right, 2)
    with pytest.raises(ValueError, match=r"of Waits describe different densities: the error rate is 0\.56"):
        jb.simulate(KEY, jb.Classifier(Waits(means, 1 / means)), 10**6)
    with pytest.raises(ValueError, match="describe different densities"):
        jb.simulate(KEY, jb.Classifier(Waits(means, means * 1.02)), 10**6)


@pytest.mark.slow
def test_samplers_are_checked_in_traces_in_other_densities_and_with_many_classes():
    means = np.array([[1.0], [5.0]])
    slope = quick_jit(jax.value_and_grad(lambda means, scale: risk_of(Waits(means, scale * means))))
    assert np.isfinite(np.append(*slope(means, 1.0))).all()
    assert np.isnan(np.append(*slope(means, 1.2))).all()
    with pytest.raises(ValueError, match="of Independent describe"):
        risk_of(jb.Independent([Waits(means, 1 / means), jb.Poisson(means)]))
    with plan.forced(True):
        assert risk_of(Waits(means, means)) == pytest.approx(0.2325, abs=0.003)
        with pytest.raises(ValueError, match="describe different densities"):
            risk_of(Waits(means, 1.2 * means))
    many = 1.5 ** np.arange(20)[:, None]
    model = jb.Classifier(jb.Gaussian(many, many[..., None] ** 2), reject_cost=0.7)
    assert 0 < jb.simulate(KEY, model, 10**5, truth=jb.Classifier(Waits(many, many))).risk.value < 1
    with pytest.raises(ValueError, match="describe different densities"):
        jb.simulate(KEY, model, 10**5, truth=jb.Classifier(Waits(many, 1.3 * many)))


def test_a_sampler_of_the_wrong_shape_is_named():
    class Flat(Laplace):
        def sample(self, key, y):
            return jnp.zeros(y.shape)

    with pytest.raises(ValueError, match=r"Flat.sample\(key, y\) gave shape \((\d+),\), but must give \(\1, 1\)"):
        jb.simulate(KEY, jb.Classifier(Flat()), 1000)


def test_an_error_that_is_too_rare_for_the_samples_does_not_look_precise():
    code, exact = jb.Classifier(jb.Bernoulli([[0.01] * 15, [0.99] * 15])), stats.binom.sf(7, 15, 0.01)
    with pytest.warns(UserWarning, match="they show only that it is below 3.7e-05"):
        report = jb.simulate(KEY, code, 10**5)
    assert report.error.value < exact / 100
    assert exact < report.error.stderr
    assert exact < report.confusion.stderr.min()
    assert_array_equal(report.confusion.high.diagonal(), 1)
    assert report.log_error.stderr == pytest.approx(report.error.stderr / report.error.value)
    assert compare(report, code).agrees("error") is None
    assert compare(report, code.replace(density=jb.Bernoulli([[0.3] * 15, [0.7] * 15]))).agrees("error") is False


def test_a_run_that_stops_short_of_rtol_warns():
    with pytest.warns(UserWarning, match="stopped at 10,000 samples") as caught:
        jb.simulate(KEY, with_error(0.1), 10**4, method="count", rtol=0.01)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("method", METHODS)
def test_degenerate_problems(method):
    same = jb.Classifier(jb.Gaussian([[1.0], [1.0]], [[1.0]]))
    for model in (same, with_error(0.1, priors=[0, 1]), with_error(0.1, loss=[[0, np.inf], [3, 0]])):
        report, exact = jb.simulate(KEY, model, 10**4, method=method), jb.analyze(model)
        assert is_within(exact.error, report.error, 2)
        assert is_within(exact.risk, report.risk, 2)


def test_traced_runs_match_and_stop_alike(x64):
    def run(key):
        return jb.simulate(key, with_error(0.05), 10**7, method="count", rtol=0.015)

    traced, plain = quick_jit(run)(KEY), run(KEY)
    assert 2**17 < traced.n == plain.n < 10**6
    assert_array_equal(traced.confusion, plain.confusion)


def test_float32_counts_past_2_to_the_24():
    model, n = with_error(0.01, priors=[0, 1]), 2**24 + 2**20 + 1
    error = quick_jit(lambda key: jb.simulate(key, model, n, method="count").error)(KEY)
    assert_allclose(error.high, 1 - 0.025 ** (1 / n), rtol=1e-6)


@pytest.mark.parametrize("method", ["conditional", "importance"])
def test_risk_has_a_gradient_and_what_jumps_has_none(fish, method):
    def figures(means):
        report = jb.simulate(KEY, fish.replace(density=jb.Gaussian(means, [[1.0]])), 10**5, method=method)
        return jnp.stack([report.risk.value, report.error.value])

    def exact(means):
        return jb.analyze(fish.replace(density=jb.Gaussian(means, [[1.0]]))).risk

    slopes = quick_jit(jax.jacfwd(figures))(fish.density.means)
    assert_allclose(slopes[0], quick_jit(jax.grad(exact))(fish.density.means), rtol=0.03)
    assert np.isnan(slopes[1]).all()


class Shifted(jb.Family):
    """Exponentials that begin at `starts`."""

    starts: jax.Array
    rates: jax.Array

    def log_prob(self, x):
        return jnp.where(x >= self.starts, jnp.log(self.rates) - self.rates * (x - self.starts), -jnp.inf).sum(1)

    def sample(self, key, y):
        return jnp.asarray(self.starts)[y] + jax.random.exponential(key, (len(y), 1)) / jnp.asarray(self.rates)[y]


def risk_of(density, **options):
    return jb.simulate(KEY, jb.Classifier(density, **options), 10**5).risk.value


def test_a_gradient_is_right_or_nan_when_the_support_moves():
    # Class 1 is named from 1 to t = 2 + log 2, so p(e) = (exp(-a) - exp(-a t) + exp(-b (t - 1))) / 2 at rates a, b.
    slopes, t = quick_jit(jax.grad(risk_of))(Shifted([[0.0], [1.0]], [[1.0], [2.0]])), 2 + np.log(2)
    assert np.isnan(slopes.starts).all()
    expected = [t * np.exp(-t) - np.exp(-1), (1 - t) * np.exp(2 - 2 * t)]
    assert_allclose(slopes.rates[:, 0], np.divide(expected, 2), atol=0.004)


@pytest.mark.slow
def test_which_parameters_move_a_jump():
    def moving(density):
        found = []

        def look(density):
            moved = [value for value, moves in discontinuities.traced_parameters(density) if moves]
            paths = jax.tree.leaves_with_path(density)
            found.extend(
                jax.tree_util.keystr(path).rpartition(".")[2]
                for path, leaf in paths
                if any(leaf is value for value in moved)
            )

        jax.eval_shape(look, density)
        return found

    moved = {name: own for name, (density, _) in FAMILIES.items() if (own := moving(density))}
    assert moved == {"clusters": ["knots"], "binned_tree": ["padded_edges"]}


@pytest.mark.slow
def test_gradients_that_no_row_shows_are_nan():
    def uniform(width, key):
        density = Boxes()
        density.log_prob = lambda x: jnp.where(abs(x - np.array([0, 2])) < width, -jnp.log(2 * width), -jnp.inf)
        density.sample = lambda key, y: (2 * y + width * jax.random.uniform(key, y.shape, minval=-1))[:, None]
        return jb.simulate(key, jb.Classifier(density), 1000).risk.value

    assert np.isnan(quick_jit(jax.grad(uniform))(1.5, KEY))
    # The risk is the sum over x of the lesser of P(j) p(x|j).
    p, priors = quick_jit(jax.grad(lambda p, priors: risk_of(jb.Bernoulli(p), priors=priors), (0, 1)))(
        np.array([[0.0], [0.7], [0.5]]), np.array([0.5, 0.5, 0.0])
    )
    assert_allclose(p[:, 0], [np.nan, -0.5, 0], atol=0.01)
    assert np.isnan(priors).tolist() == [False, False, True]


@pytest.mark.parametrize("n_classes", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_log_error_has_a_derivative_at_a_prior_of_0(n_classes):
    # The rule's boundaries are midway. Its first class errs with Q(4), and the truth's last, if it had rows, with Q(3).
    means = 8.0 * np.arange(n_classes)[:, None]
    model, first, last = jb.Classifier(jb.Gaussian(means, [[1.0]])), *np.eye(n_classes)[[0, -1]]

    def log_error(share):
        truth = jb.Classifier(jb.Gaussian(means - last[:, None], [[1.0]]), priors=first + share * (last - first))
        return jb.simulate(KEY, model, 10**5, truth=truth).log_error.value

    assert quick_jit(jax.grad(log_error))(0.0) == pytest.approx(stats.norm.sf(3) / stats.norm.sf(4) - 1, rel=0.1)


@pytest.mark.slow
def test_intervals_and_an_infinite_risk_have_no_derivative():
    model = jb.Classifier(jb.Gaussian([[0.0], [2.0]], [[1.0]]), priors=[1, 0], loss=[[0, np.inf], [1, 0]])

    def report(gap):
        truth = jb.Classifier(jb.Gaussian([[0.0], [gap]], [[1.0]]))
        found = jb.simulate(KEY, model, 1000, truth=truth, method="conditional")
        return found.error, found.risk.value

    (error, risk), (slopes, risk_slope) = quick_jit(lambda gap: jax.jvp(report, (gap,), (1.0,)))(2.0)
    assert (error.value, risk, slopes.value) == pytest.approx((0.5, np.inf, 0), abs=0.05)
    assert np.isnan([risk_slope, *slopes[1:]]).all()


def test_float32_normals_are_normal_and_have_long_tails():
    draw = jax.jit(random_numbers.normals, static_argnums=(2, 3))
    z = np.asarray(draw(random_numbers.seed_of(KEY), np.arange(100_000), 3, np.dtype(np.float32)))
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.01
    assert_allclose(np.corrcoef([*z, *z**2]), np.eye(6), atol=0.015)
    first, second = np.array([[0, 0, 3]], np.uint32), np.array([[0, 255, 0]], np.uint32)
    pairs = jax.jit(random_numbers.box_muller, static_argnums=2)(first, second, np.dtype(np.float32))
    assert_allclose(stats.rayleigh.sf(np.hypot(*pairs))[0], np.array([0.5, 255.5, 768.5]) / 2**40, rtol=1e-4)


def test_exact_roc_and_operating_point():
    model = with_error(0.1, priors=[0.9, 0.1])
    curve, distance = jb.roc(model), 2 * stats.norm.isf(0.1)
    assert_allclose(curve.detection, stats.norm.cdf(stats.norm.ppf(curve.false_alarm) + distance), rtol=1e-6)
    assert curve.false_alarm[0] < 1e-6 > curve.miss[-1]
    # In two dimensions, these spheres' curve is a power law.
    point = jb.neyman_pearson(diagonal(np.zeros((2, 2)), [[1, 1], [4, 4]]), 1e-40)
    assert_allclose([point.false_alarm, point.detection], [1e-40, 1e-10], rtol=1e-9)


def test_simulated_roc_and_operating_point():
    model = with_error(0.1, priors=[0.99, 0.01])
    curve = jb.roc(model, key=KEY, n=200_000)
    exact = jb.roc(model, curve.log_cut)
    assert_allclose([curve.false_alarm.value, curve.miss.value], [exact.false_alarm, exact.miss], atol=0.006)
    point = jb.neyman_pearson(model, 0.01, key=KEY, n=200_000)
    assert 0.0099 < point.false_alarm.high <= 0.01
    assert point.detection.value == pytest.approx(
        stats.norm.cdf(stats.norm.ppf(0.01) + 2 * stats.norm.isf(0.1)), abs=0.03
    )


def test_error_reject_curves(fish):
    costs = [0.3, 0.05, 0.5, 0]
    exact, counted = jb.error_reject(fish, costs), jb.error_reject(fish, costs, key=KEY, n=200_000)
    assert_allclose(exact.error[2], jb.bayes_error(fish))
    assert_allclose(exact.reject_rate[2:], [0, 1], atol=1e-15)
    assert_allclose([counted.error.value, counted.reject_rate.value], exact[1:], atol=0.004)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: jb.simulate(0, model, 10), "random key"),
        (lambda model: jb.simulate(KEY, model, 0), "n is 0"),
        (lambda model: jb.simulate(KEY, model, 10.5), "whole number"),
        (lambda model: jb.simulate(KEY, model, 10, rtol=5), "rtol is 5"),
        (lambda model: jb.simulate(KEY, model, 10, method="exact"), "must be one of"),
        (lambda model: jb.simulate(KEY, jb.Classifier(Laplace()), 10, method="importance"), "Gaussian"),
        (lambda model: jb.simulate(KEY, jb.Classifier(Boxes()), 100, method="count"), "impossible"),
        (lambda model: jb.roc(jb.Classifier(Laplace())), "key="),
        (lambda model: jb.roc(random_model("lda")), "two classes"),
        (lambda model: jb.neyman_pearson(model, 1.5), "between 0 and 1"),
        (lambda model: jb.neyman_pearson(model, 1e-6, key=KEY, n=1000), "too few"),
        (lambda model: jb.error_reject(model, [-1]), "0 or more"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(with_error(0.1))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["count", "conditional"])
def test_the_units_in_a_call_do_not_change_the_answer(monkeypatch, method):
    model = random_model("qda", 33 if method == "count" else 3, 2)
    expected = jb.simulate(KEY, model, 10**6, method=method)
    monkeypatch.setattr(units, "_MOST_STACKED_BYTES", 0)
    jax.tree.map(assert_array_equal, jb.simulate(KEY, model, 10**6, method=method), expected)


def test_a_density_that_is_not_written_in_jax_says_so():
    class Rayleigh:
        n_classes, n_features = 2, 1

        def log_prob(self, x):
            return np.log(x / np.array([1, 9])) - x**2 / np.array([2, 18])

        def sample(self, key, y):
            return np.random.default_rng(0).rayleigh(np.array([1, 3])[y])[:, None]

    with pytest.raises(ValueError, match=r"Rayleigh.log_prob is compiled, so it must be written in JAX"):
        jb.Classifier(Rayleigh()).posterior([[1.0]])
    with pytest.raises(ValueError, match=r"Rayleigh.sample is compiled"):
        jb.simulate(jax.random.key(0), jb.Classifier(Rayleigh()), 1000)
