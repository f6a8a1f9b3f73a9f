import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jbayes as jb
from tests.oracles import KINDS, answers, covariances, draw, random_model

LINE = jb.Gaussian([[4.0], [7.0]], [[1.0]])
INF = np.inf


def test_priors_and_losses_by_label(fish):
    loss = pd.DataFrame([[0, 1], [2, 0]], index=["sea bass", "salmon"], columns=["sea bass", "salmon"])
    model = jb.Classifier(LINE, classes=fish.classes, priors=pd.Series({"sea bass": 0.6, "salmon": 0.4}), loss=loss)
    assert model.actions == ("salmon", "sea bass")
    assert_array_equal(model.priors, [0.4, 0.6])
    assert_array_equal(model.loss, [[0, 2], [1, 0]])
    assert_array_equal(fish.loss_matrix, [[0, 2], [1, 0], [0.2, 0.2]])


def test_actions_need_not_be_classes():
    loss = {"approve": {0: -1, 1: 5}, "review": {0: 0.1, 1: 0.1}, "decline": {0: 1, 1: 0}}
    model = jb.Classifier(LINE, loss=loss)
    x = np.linspace(2, 9, 200)[:, None]
    assert model.actions == ("approve", "review", "decline")
    assert_array_equal(model.decide(x), answers(model, x)["decide"])
    assert set(model.decide(x)) == {0, 1, 2}


@pytest.mark.parametrize("array", [np.array, np.float32, jnp.array])
def test_ties_go_to_the_lowest_index(array):
    assert jb.Classifier(LINE).decide(array([5.5])) == 0
    assert jb.Classifier(LINE, reject_cost=0.5).decide(array([5.5])) == 0
    assert jb.Classifier(LINE, loss=[[3, 3], [1, 2], [1, 2]], actions=["a", "b", "c"]).decide(array([1.0])) == 1


@pytest.mark.parametrize("array", [np.array, np.float32, jnp.array])
def test_decisions_survive_posteriors_that_round_to_zero(array):
    far = array([-1000.0])
    assert jb.Classifier(LINE, loss=[[1, 5], [1, 3]]).decide(far) == 1
    assert jb.Classifier(LINE, reject_cost=0).decide(far) == 2
    forbidding = jb.Classifier(LINE, loss=[[0, INF], [1, 0]])
    assert forbidding.decide(far) == 1
    assert_array_equal(forbidding.risk(far), [INF, 1])


def test_an_infinite_loss_on_an_impossible_class_costs_nothing():
    model = jb.Classifier(LINE, priors=[1, 0], loss=[[0, INF], [1, 0]])
    assert_array_equal(model.risk([7.0]), [0, 1])
    assert_array_equal(model.log_posterior([7.0]), [0, -INF])
    assert model.decide([7.0]) == 0


def test_an_outlier_level_below_float32():
    assert jb.Classifier(LINE, outlier_level=1e-60).decide(jnp.array([[12.0], [99.0]])).tolist() == [1, 2]


def test_losses_beyond_float32():
    model = jb.Classifier(LINE, loss=[[0, 1e60], [1, 0]])
    x = np.linspace(-60, 0, 61, dtype=np.float32)[:, None]
    assert_array_equal(model.decide(x), answers(model, x)["decide"])


@pytest.mark.parametrize("array", [np.array, np.float32, jnp.array])
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_row_is_invalid_and_spoils_no_other(kind, array):
    model = random_model(kind, reject_cost=0.3)
    clean, _ = draw(model, 50)
    x, bad = clean.copy(), [3, 10, 49]
    x[bad, [0, 1, 3]] = np.nan, INF, -INF
    for method in ("posterior", "log_likelihood", "log_evidence", "risk", "decide"):
        result, expected = (np.array(getattr(model, method)(array(rows))) for rows in (x, clean))
        expected[bad] = jb.INVALID if method == "decide" else np.nan
        assert_array_equal(result, expected)


@pytest.mark.parametrize("array", [np.array, np.float32, jnp.array])
def test_priors_and_losses_for_each_row(array):
    model, rng = random_model("qda", reject_cost=0.4), np.random.default_rng(0)
    x, _ = draw(model, 9000)
    priors, loss = rng.dirichlet([1, 1, 1], len(x)), rng.uniform(0, 3, (len(x), 4, 3))
    expected = answers(model, x, priors, loss)
    assert_allclose(model.risk(array(x), priors=array(priors), loss=array(loss)), expected["risk"], atol=1e-4)
    clear = np.diff(np.sort(expected["risk"]))[:, 0] > 1e-4
    assert_array_equal(model.decide(array(x), priors=array(priors), loss=array(loss))[clear], expected["decide"][clear])


def test_overrides_broadcast_and_keep_the_reject_row(fish):
    x, loss = np.linspace(3, 8, 12).reshape(3, 4, 1), [[0, 1], [7, 0]]
    changed = fish.replace(priors=[0.9, 0.1], loss=loss)
    assert_allclose(fish.risk(x, priors=[0.9, 0.1], loss=loss), changed.risk(x))
    assert_allclose(fish.posterior(x, priors={"sea bass": 0.1, "salmon": 0.9}), changed.posterior(x))
    with pytest.raises(ValueError, match=r"sum of priors\[1\] is 1.5"):
        fish.posterior([[1.0], [2.0]], priors=[[0.5, 0.5], [1, 0.5]])
    with pytest.raises(ValueError, match="loss has shape"):
        fish.risk(x, loss=np.ones((5, 3, 2)))


@pytest.mark.parametrize("kind", KINDS)
def test_discriminants(kind):
    model = random_model(kind)
    x, _ = draw(model, 20)
    quadratic, linear, constant = model.discriminants()
    values = np.einsum("ni,cij,nj->nc", x, quadratic, x) + x @ linear.T + constant
    assert_allclose(values, answers(model, x)["log_likelihood"] + np.log(model.priors), atol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_discriminants_leave_ignored_features_out(kind):
    model = random_model(kind, ignored=[0, 2], calibration=jb.Calibration(2, offsets := [1, 0, -1]))
    x, _ = draw(model, 20)
    quadratic, linear, constant = model.discriminants()
    values = np.einsum("ni,cij,nj->nc", x, quadratic, x) + x @ linear.T + constant
    pairs = zip(model.density.means, covariances(model.density), strict=True)
    logs = [stats.multivariate_normal(mean[1::2], cov[1::2, 1::2]).logpdf(x[:, 1::2]) for mean, cov in pairs]
    assert_allclose(values, np.transpose(logs) / 2 + offsets + np.log(model.priors), atol=1e-10)
    with pytest.raises(ValueError, match="ignored feature"):
        jax.jit(lambda at: model.subset(at))(np.array([0, 1]))


def test_thresholds_by_hand(fish):
    cuts, actions, _ = fish.thresholds()
    assert_allclose(cuts, [0.2 * 0.6 / (0.8 * 0.4), 1.8 * 0.6 / (0.2 * 0.4)])
    assert actions == ("sea bass", "reject", "salmon")
    assert_allclose(fish.replace(reject_cost=5).thresholds().cuts, [2 * 0.6 / 0.4])
    assert fish.replace(priors=[1, 0]).thresholds().actions == ("salmon",)
    # Three risks that meet in a point leave rejection no interval.
    assert fish.replace(loss=[[0, 6], [3, 0]], reject_cost=2).thresholds().actions == ("sea bass", "salmon")


@pytest.mark.parametrize("seed", range(10))
def test_thresholds_give_the_decisions(seed):
    rng = np.random.default_rng(seed)
    loss = np.where(rng.random((6, 2)) < 0.1, INF, rng.uniform(-1, 3, (6, 2)))
    model = random_model("qda", 2, seed=seed, loss=loss, actions=list("abcdef"))
    x, _ = draw(model, 500)
    cuts, _, decisions = model.thresholds()
    assert_array_equal(decisions[np.searchsorted(np.log(cuts), model.log_likelihood_ratio(x))], model.decide(x))


@pytest.mark.parametrize("kind", KINDS)
def test_samples_follow_the_model(kind):
    model = random_model(kind)
    x, y = map(np.asarray, model.sample(jax.random.key(0), 60_001))
    assert_allclose(np.bincount(y) / len(y), model.priors, atol=0.01)
    for index, cov in enumerate(covariances(model.density)):
        assert_allclose(x[y == index].mean(0), model.density.means[index], atol=0.05)
        assert_allclose(np.cov(x[y == index].T), cov, atol=0.07)
    assert_array_equal(model.sample(jax.random.key(0), [2, 0, 1])[1], [0, 0, 2])


@pytest.mark.parametrize("kind", KINDS)
def test_subset_is_the_marginal(kind):
    model = random_model(kind, features=list("abcd"))
    part, x = model.subset(["d", 1]), np.array([0.3, -0.2])
    pairs = zip(model.density.means, covariances(model.density), strict=True)
    expected = [stats.multivariate_normal(mean[[3, 1]], cov[np.ix_([3, 1], [3, 1])]).logpdf(x) for mean, cov in pairs]
    assert part.features == ("d", "b")
    assert_allclose(part.log_likelihood(x), expected)
    for wrong in (["e"], [4], [], [0, "a"]):
        with pytest.raises(ValueError, match="feature"):
            model.subset(wrong)


def test_replace(fish):
    assert fish.replace(reject_cost=None).actions == fish.classes
    assert fish.replace(classes=["a", "b"]).actions == ("a", "b", "reject")
    assert_array_equal(fish.replace(loss=None).loss, [[0, 1], [1, 0]])
    assert fish.replace(loss={"can": [0, 1], "bin": [1, 1]}).actions == ("can", "bin", "reject")
    assert fish.replace(priors=[0.5, 0.5]).density is fish.density


def test_models_are_immutable_and_pickle(fish):
    means = np.array([[4.0], [7.0]])
    density = jb.Gaussian(means, [[1.0]])
    means[0] = 99
    assert density.means[0] == 4
    with pytest.raises(AttributeError):
        fish.priors = [0.5, 0.5]
    with pytest.raises(ValueError, match="read-only"):
        fish.priors[0] = 1
    expected = fish.risk([5.0])
    assert_array_equal(pickle.loads(pickle.dumps(fish)).risk([5.0]), expected)


def test_rounded_priors_pass():
    assert_allclose(random_model("lda", priors=[0.33, 0.33, 0.33]).priors, 1 / 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": [-0.1, 1.1]}, r"priors\[0\] is -0.1"),
        ({"priors": [0.5, 0.4]}, "sum of priors is 0.9"),
        ({"priors": [0.5, np.nan]}, r"priors\[1\] is nan"),
        ({"priors": [0.2, 0.3, 0.5]}, r"shape \(3,\)"),
        ({"priors": {0: 1.0}}, "no entry for 1"),
        ({"priors": {0: 0.5, "cod": 0.5}}, "entry for 'cod'"),
        ({"loss": np.ones((3, 2))}, r"shape \(3, 2\), but must be \(2, 2\)"),
        ({"loss": [[0, 1], [1]]}, "rectangular"),
        ({"loss": [[0, np.nan], [1, 0]]}, r"loss\[0, 1\] is nan"),
        ({"loss": {0: {0: 0}, 1: {0: 1, 1: 0}}}, r"loss\[0\] has no entry for 1"),
        ({"actions": ["buy", "sell"]}, "need a loss matrix"),
        ({"classes": ["reject", "b"], "reject_cost": 1}, "has that name"),
        ({"classes": ["a", "a"]}, "'a' 2 times"),
        ({"features": ["a", "b"]}, "2 names"),
    ],
)
def test_bad_policies(options, message):
    with pytest.raises(ValueError, match=message):
        jb.Classifier(LINE, **options)


@pytest.mark.parametrize("units", [[1, 1], [1e-9, 1e9]])
@pytest.mark.parametrize(
    ("cov", "message"),
    [
        ([[1, 0.5], [0.4, 1]], "symmetric"),
        ([[1, 2], [2, 1]], "not positive definite.*-1"),
        ([[0.1, 0.3], [0.3, 0.9]], "not positive definite"),
        ([[1, 0], [0, 0]], r"cov\[1, 1\] is 0"),
        ([np.eye(2), [[1, 1], [1, 1]]], r"cov\[1\] is not positive definite"),
        ([[1, 0], [0, np.nan]], "finite"),
    ],
)
def test_bad_covariances(cov, message, units):
    with pytest.raises(ValueError, match=message):
        jb.Gaussian(np.zeros((2, 2)), np.array(cov) * np.outer(units, units))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((5, 2)), r"shape \(5, 2\).*1 feature"),
        (jnp.zeros(5), r"x\[:, None\]"),
        ([["a"]], "real numbers"),
        ([[1j]], "real numbers"),
        (pd.DataFrame({"lightness": [1.0]}), "jb.score"),
    ],
)
def test_bad_rows(fish, x, message):
    with pytest.raises(ValueError, match=message):
        fish.posterior(x)


class Uniform:
    """A user's density, and not a pytree."""

    n_classes, n_features = 2, 1

    def log_prob(self, x):
        return jax.scipy.stats.uniform.logpdf(x[0], jnp.array([0.0, 1.0]), jnp.array([2.0, 4.0]))


@pytest.mark.parametrize("array", [np.array, np.float32, jnp.array])
def test_a_density_needs_only_log_prob(array):
    density = Uniform()
    model, x = jb.Classifier(density), array([[0.5], [1.5], [9.0]])
    assert model.density is density
    assert_allclose(model.posterior(x), [[1, 0], [2 / 3, 1 / 3], [np.nan, np.nan]], atol=1e-6)
    assert_allclose(model.log_evidence(x), [*special.xlogy(1, [1 / 4, 3 / 8]), -INF], atol=1e-6)
    assert_array_equal(jax.jit(jb.Classifier.decide)(model, x), [0, 0, jb.INVALID])
    with pytest.raises(ValueError, match="sample"):
        model.sample(jax.random.key(0), 1)


def test_a_density_may_borrow_its_log_prob():
    density = SimpleNamespace(n_classes=2, n_features=1, log_prob=LINE.log_prob)
    model = jb.Classifier(density).replace(priors=[0.1, 0.9])
    assert model.density is density
    assert_allclose(model.posterior([5.5]), [0.1, 0.9])


def test_names_are_never_ignored(fish):
    swapped = {"sea bass": [0.9, 0.9], "salmon": [0.1, 0.1]}
    for call in (
        lambda: fish.replace(loss=pl.DataFrame(swapped)),
        lambda: fish.posterior([[1], [2]], priors=pl.DataFrame(swapped)),
        lambda: fish.posterior([[1], [2]], priors=pd.DataFrame(swapped)),
        lambda: fish.posterior([[1]], observed=pd.DataFrame({"other": [True]})),
        lambda: fish.posterior(pd.Series({"other": 1.0})),
    ):
        with pytest.raises(ValueError, match="name"):
            call()


def test_a_density_that_solves_in_batches_does_not_deadlock():
    roots = np.eye(30) * np.arange(1.0, 9)[:, None, None]

    def log_prob(x):
        white = jax.scipy.linalg.solve_triangular(roots, jnp.broadcast_to(x[:, None], (8, 30, 1)), lower=True)
        return -(white**2).sum((1, 2))

    model = jb.Classifier(SimpleNamespace(n_classes=8, n_features=30, log_prob=log_prob))
    assert_allclose(model.log_likelihood(np.ones((40_000, 30)))[-1], -30 / np.arange(1, 9) ** 2)


def test_the_parabolic_boundary_of_duda_hart_and_stork():
    terms = jb.Classifier(jb.DiagonalGaussian([[3, 6], [3, -2]], [[0.5, 2], [2, 2]])).discriminants()
    quadratic, linear, constant = (term[0] - term[1] for term in terms)
    polynomial = -np.array([constant, linear[0], quadratic[0, 0]]) / linear[1]
    assert_allclose(polynomial, [3.5142132048600137, -1.125, 0.1875], rtol=1e-11)


@pytest.mark.parametrize("cost", [None, 0.6, *(pytest.param(cost, marks=pytest.mark.slow) for cost in (0, np.inf))])
def test_the_default_loss_of_many_classes_equals_its_matrix(cost, tmp_path):
    n, rng = 130, np.random.default_rng(0)
    model = jb.Classifier(jb.Gaussian(np.arange(n)[:, None] ** 2 / 100, [[1.0]]), reject_cost=cost, features=["x"])
    written = model.replace(loss=1 - np.eye(n))
    assert_array_equal(model.loss, written.loss)
    x = np.r_[rng.uniform(0, 170, 200), 200, 5000, np.nan][:, None]
    assert_array_equal(model.decide(x), written.decide(x))
    assert_allclose(model.risk(x), written.risk(x), rtol=1e-12)
    assert 0 < model.risk(x[200])[n - 1] < 1e-30
    own = rng.random((len(x), n, n))
    assert_allclose(model.risk(x, loss=own), written.risk(x, loss=own))
    jb.save(model, path := tmp_path / "model.jbayes")
    assert path.stat().st_size < 8 * n * n / 10
    assert_array_equal(jb.load(path).loss_matrix, written.loss_matrix)
    assert len(pickled := pickle.dumps(model)) < 8 * n * n / 10
    assert pickle.loads(pickled).loss is model.loss


@pytest.mark.parametrize("classes", [(), (3,)])
def test_discriminants_of_low_rank_classes(classes):
    rng = np.random.default_rng(0)
    density = jb.LowRankGaussian(
        rng.normal(size=(3, 5)), rng.normal(size=(*classes, 5, 2)), 1 + rng.random((*classes, 5))
    )
    expected = jb.Classifier(jb.Gaussian(density.means, density.cov)).discriminants()
    for found, own in zip(jb.Classifier(density).discriminants(), expected, strict=True):
        assert_allclose(found, own, atol=1e-12)


def test_discriminants_of_wide_lda():
    x, y = np.random.default_rng(0).normal(size=(20, 2308)), np.arange(20) % 2
    model = jb.fit(x, y, "lda", shrinkage=0.5)
    terms = model.discriminants()
    logs = model.log_posterior(x)
    assert_allclose(np.diff(x @ terms.linear.T + terms.constant), np.diff(logs), atol=1e-6)


def test_a_policy_names_classes_in_any_case_that_is_not_ambiguous():
    density = jb.Gaussian([[0.0], [1.0]], [[1.0]])
    assert jb.Classifier(density, classes=["False", "True"], priors={"true": 0.2, "false": 0.8}).priors[1] == 0.2
    loss = {"true": {"false": 5, "true": 0}, "false": {"false": 0, "true": 1}, "ask": {"false": 0.3, "true": 0.3}}
    model = jb.Classifier(density, classes=["False", "True"], loss=loss)
    assert (model.actions, model.action_classes, model.loss[0, 0]) == (("True", "False", "ask"), (1, 0, None), 5)
    assert jb.Classifier(density, classes=model.classes, loss=loss, actions=list(loss)).actions == tuple(loss)
    with pytest.raises(ValueError, match="entry for 'aa'"):
        jb.Classifier(density, classes=["Aa", "AA"], priors={"aa": 0.2, "AA": 0.8})
