import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jbayes as jb
from tests.error_oracles import (
    I_LAMBDA,
    along,
    diagonal,
    line_confusion,
    plane_chance_of_class_0,
    quick_jit,
    spheres_error,
    two_class_line_errors,
)
from tests.oracles import random_model

DHS = [[3, 6], [3, -2]], [[0.5, 2], [2, 2]]
TILTED = jb.Classifier(jb.Gaussian([[2, 4], [5, 0]], [[[1, 1.5], [1.5, 3]], [[3, 0], [0, 1]]]))
ONES = np.ones(20)
PUBLISHED = {
    "Duda": (diagonal(*DHS), 0.002073162281186309, [0.002061061794225297, 0.0020852627681473205]),
    "I-I": (diagonal([[0] * 8, [2.56] + [0] * 7], np.ones((2, 8))), 0.10027256795444209, None),
    "I-4I": (
        diagonal(np.zeros((2, 8)), [[1] * 8, [4] * 8]),
        0.09001327148975377,
        [0.06341896203170179, 0.11660758094780577],
    ),
    "I-Lambda": (diagonal(*I_LAMBDA), 0.018006300657038683, [0.014588932360519379, 0.02142366895355799]),
    "twonorm": (diagonal([ONES / 5**0.5, -ONES / 5**0.5], [ONES, ONES]), 0.02275013194817921, None),
    "ringnorm": (
        diagonal([0 * ONES, ONES / 20**0.5], [4 * ONES, ONES]),
        0.014965409065597455,
        [0.01887696080273751, 0.011053857328457402],
    ),
    "tilted": (TILTED, 0.007896110770911513, [0.0037365438575231984, 0.012055677684299828]),
    "far": (diagonal([[0, 0], [30, 10]], [[1, 1], [4, 0.25]]), 5.3728629008720885e-31, None),
    "farther": (diagonal([[0, 0], [96, 32]], [[1, 1], [4, 0.25]]), 1.6705277186806234e-297, None),
    "three": (diagonal([[-1], [1], [4]], [[1], [2], [0.5]]), 0.1813352412756907, None),
    "three far": (diagonal([[-34], [34], [136]], [[1], [2], [0.5]]), 4.939674208681725e-175, None),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_errors(name):
    model, error, class_errors = PUBLISHED[name]
    report = jb.analyze(model)
    assert_allclose([report.error, report.risk, np.exp(report.log_error), jb.bayes_error(model)], error, rtol=1e-11)
    if class_errors:
        assert_allclose(report.confusion[[1, 0], [0, 1]], class_errors, rtol=1e-11)


def test_published_confusion_reject_risk_and_linear_rule():
    joint = [
        [0.28542294606168517, 0.04788434844860466, 2.6038823043487808e-05],
        [0.08465537975089303, 0.21402729810877608, 0.03465065547366422],
        [4.325314559596153e-09, 0.014118814454170748, 0.31921451455384803],
    ]
    assert_allclose(jb.analyze(PUBLISHED["three"][0]).confusion.T / 3, joint, rtol=1e-11)
    assert_allclose(jb.analyze(diagonal(*I_LAMBDA, reject_cost=0.1)).risk, 0.009325550560771098, rtol=1e-11)
    linear = jb.Classifier(jb.Gaussian([[-0.7, 1], [0.7, -1]], np.eye(2)))
    assert_allclose(jb.analyze(linear, TILTED).error, 0.013345290519491251, rtol=1e-11)


def test_published_extremes():
    report = jb.analyze(jb.Classifier(jb.Gaussian([[0, 0, 0], [200, 0, 0]], np.eye(3))))
    assert_allclose(report.log_error / np.log(10), -2173.8715428690343, rtol=1e-11)
    spheres = diagonal(np.zeros((2, 1000)), np.ones((2, 1000)) * [[1], [4]])
    assert_allclose(jb.bayes_error(spheres), 4.001222421571706e-53, rtol=1e-11)
    mean = np.arange(1, 1001) ** -0.5
    trunk = jb.Classifier(jb.Gaussian([mean, -mean], np.eye(1000)))
    assert_allclose(jb.bayes_error(trunk), 0.003109940117286903, rtol=1e-11)


@pytest.mark.parametrize(
    ("problem", "distance", "bounds"),
    [
        (DHS, 4.111571775657105, [0.008191002721309668, 0.008189916839395005]),
        (I_LAMBDA, 2.355425931889616, [0.04742654848527221, 0.04568509248844517]),
    ],
)
def test_published_bounds(problem, distance, bounds):
    assert_allclose(jb.error_bounds(diagonal(*problem))[:2], bounds, rtol=1e-11)
    assert_allclose(jb.separability(diagonal(*problem), "bhattacharyya"), [[0, distance], [distance, 0]], rtol=1e-11)


def test_bounds_enclose_the_error_of_many_classes():
    for seed in range(30):
        model = random_model("qda", 3, 1, seed, apart=seed / 3)
        bounds = jb.error_bounds(model)
        assert bounds.lower <= jb.bayes_error(model) <= bounds.chernoff <= bounds.bhattacharyya


def test_separability_by_quadrature():
    model, x = diagonal([[0], [2], [9]], [[1], [3], [2]], priors=[0.2, 0.6, 0.2]), np.linspace(-30, 30, 6001)
    first, second = stats.norm.pdf(x), stats.norm.pdf(x, 2, 3**0.5)
    least = optimize.minimize_scalar(lambda s: np.trapezoid(first**s * second ** (1 - s), x), bounds=(0, 1)).fun
    directed = stats.entropy(first, second), stats.entropy(second, first)
    expected = {
        "snr": 1 / 2.5**0.5,
        "chernoff": -np.log(least),
        "jeffries_matusita": np.trapezoid((first**0.5 - second**0.5) ** 2, x),
        "kullback_leibler": directed,
        "transformed_divergence": 2 - 2 * np.exp(-sum(directed) / 8),
    }
    for criterion, value in expected.items():
        assert_allclose(jb.separability(model, criterion)[[0, 1], [1, 0]], value, rtol=1e-8)


def test_two_classes_on_a_line_against_mpmath():
    rng = np.random.default_rng(0)
    for _ in range(150):
        deviations = 1, 10 ** (rng.choice([1e-7, 1e-3, 0.3, 6]) * rng.uniform(-1, 1))
        means = 0, sum(deviations) * 36 * rng.uniform() ** 5
        priors = special.softmax([0, rng.choice([0, 1, 20]) * rng.normal()])
        model = diagonal(np.c_[list(means)], np.c_[list(deviations)] ** 2, priors=priors)
        errors = two_class_line_errors(means, np.sqrt(model.density.variances[:, 0]), priors)
        assert_allclose([jb.bayes_error(model), jb.analyze(model).error], errors @ priors, rtol=1e-9)


def test_fitted_rules_against_quadrature():
    for seed in range(25):
        model, truth = (random_model("qda", 2, 2, seed + shift, loss=[[0, 1 + seed], [4, 0]]) for shift in (0, 100))
        for judge in (None, truth):
            density = (judge or model).density
            chances = np.array(
                [
                    plane_chance_of_class_0(shifted(model), *each)
                    for each in zip(density.means, density.cov, strict=True)
                ]
            )
            report = jb.analyze(model, judge)
            assert_allclose(report.confusion, [chances, 1 - chances], atol=1e-10)
            assert_allclose(report.risk, (model.loss * report.confusion).sum(0) @ (judge or model).priors)


def shifted(model):
    """The 0-1 rule that decides as the model does."""
    weights = model.priors * model.loss[[1, 0], [0, 1]]
    return model.replace(priors=weights / weights.sum(), loss=None)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_any_loss_on_a_line(n_classes):
    for seed in range(12):
        loss = np.random.default_rng(seed).uniform(-0.3, 0.3, (n_classes, n_classes)) + 1 - np.eye(n_classes)
        model = random_model("qda", n_classes, 1, seed, loss=loss, reject_cost=0.35)
        truth = random_model("qda", n_classes, 1, seed + 50)
        assert_allclose(jb.analyze(model, truth).confusion, line_confusion(model, truth), atol=1e-11)


def test_an_action_that_barely_wins_is_found():
    model = diagonal([[-1.3], [0.1], [2]], [[1], [0.8], [1.2]])
    doubt = 1 - model.posterior(np.linspace(-1, 1, 20001)[:, None])[:, 1].max()
    wary = model.replace(reject_cost=doubt + 1e-6)
    confusion = jb.analyze(wary, wary.replace(density=model.density.to_gaussian())).confusion
    assert 0 < confusion[1, 1] < 0.01
    assert_allclose(confusion, line_confusion(wary), atol=1e-10)


@pytest.mark.parametrize("ratio", [1 + 1e-9, 1.001, 1e3, 1e12, 1e30])
def test_spheres_of_any_ratio(ratio):
    model = diagonal(np.zeros((2, 8)), np.ones((2, 8)) * [[1], [ratio]])
    assert_allclose([jb.bayes_error(model), jb.analyze(model).error], spheres_error(8, ratio), rtol=1e-9)


def test_ill_conditioned_coordinates_change_nothing():
    model, error, _ = PUBLISHED["I-Lambda"]
    rotation = stats.ortho_group.rvs(8, random_state=0)
    change = np.logspace(-8, 8, 8)[:, None] * (rotation * np.logspace(0, 3, 8))
    density = model.density.to_gaussian()
    assert_allclose(
        jb.bayes_error(jb.Classifier(jb.Gaussian(density.means @ change.T, change @ density.cov @ change.T))),
        error,
        rtol=1e-9,
    )


@pytest.mark.parametrize(
    ("model", "error", "risk", "rates"),
    [
        (diagonal([[1, 1]] * 2, [[1, 2]] * 2), 0.5, 0.5, [1, 0]),
        (diagonal([[1, 1]] * 2, [[1, 2]] * 2, priors=[0.3, 0.7]), 0.3, 0.3, [0, 1]),
        (diagonal(*DHS, priors=[0, 1]), 0, 0, [0, 1]),
        (diagonal(*DHS, loss=[[0, np.inf], [3, 0]]), 0.5, 1.5, [0, 1]),
        (diagonal(*DHS, loss=[[0, np.inf], [np.inf, 0]]), 0.5, np.inf, [1, 0]),
        (diagonal([[0, 0]] * 2, [[1, 1], [2, 2]], priors=[0.1, 0.9]), 0.1, 0.1, [0, 1]),
        (diagonal([[0], [0], [0]], [[1], [1], [1]]), 2 / 3, 2 / 3, [1, 0, 0]),
    ],
)
def test_degenerate_problems(model, error, risk, rates):
    report = jb.analyze(model)
    assert_allclose([report.error, report.risk], [error, risk], rtol=1e-12)
    assert_allclose(report.action_rates, rates, rtol=1e-12)


def test_actions_that_are_not_classes_have_no_error():
    report = jb.analyze(diagonal(*DHS, loss=[[0, 1], [1, 0]], actions=["approve", "decline"]))
    assert (report.error, report.log_error) == (None, None)
    assert report.risk == pytest.approx(PUBLISHED["Duda"][1])


@pytest.mark.parametrize(
    ("function", "model"),
    [
        (lambda model: jb.analyze(model, TILTED).error, diagonal([[2, 3], [4, 1]], [[1, 1], [2, 2]], reject_cost=0.2)),
        (lambda model: jb.analyze(model).error, diagonal([[-1], [1], [4]], [[1], [2], [0.5]], reject_cost=0.2)),
        (lambda model: jb.error_bounds(model).chernoff, TILTED),
        (lambda model: jb.neyman_pearson(model, 0.01).miss, jb.Classifier(jb.Gaussian([[0], [3]], [[1]]))),
    ],
)
@pytest.mark.slow
def test_gradients(x64, function, model):
    assert_allclose(*along(function, model), rtol=1e-6)


def test_gradients_where_eigenvalues_repeat_or_classes_coincide(x64):
    def error(means, cov, priors):
        model = jb.Classifier(jb.Gaussian(means, cov), priors=priors)
        return jb.bayes_error(model) + jb.analyze(model).error

    both, eye, half = quick_jit(jax.value_and_grad(error, (0, 1, 2))), np.eye(2), np.full(2, 0.5)
    point, step = (np.array([[0, 0], [1, 2.0]]), np.stack([eye, 4 * eye]), half), 1e-6 * np.stack([1 - eye, eye])
    slope = (both(point[0], point[1] + step, half)[0] - both(point[0], point[1] - step, half)[0]) / 2
    assert_allclose((both(*point)[1][1] * step).sum(), slope, rtol=1e-6)
    for awkward in [
        (0 * eye, np.stack([eye, eye]), half),
        (eye, np.stack([eye, eye * (1 + 1e-13)]), half),
        (eye, np.stack([eye, np.diag([1e-12, 1e12])]), half),
        (0 * eye, np.stack([eye, 2 * eye]), np.array([0.1, 0.9])),
        (*point[:2], np.array([0.0, 1.0])),
    ]:
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(both(*awkward)))


@pytest.mark.slow
@pytest.mark.parametrize("judged", [False, True])
def test_second_derivatives_where_eigenvalues_repeat(x64, judged):
    rng = np.random.default_rng(0)
    gaps, bends = rng.normal(size=(2, 3, 2)), rng.normal(size=(2, 3, 3, 2))

    def error(t, apart):
        cov = np.stack([np.eye(3), 4 * np.eye(3)]) + (bends + bends.swapaxes(1, 2)) @ t
        model = jb.Classifier(jb.Gaussian(apart * np.eye(2, 3) + gaps @ t, cov), priors=[0.4, 0.6])
        truth = diagonal(np.zeros((2, 3)), [[1.5] * 3, [3] * 3])
        return jb.analyze(model, truth).error if judged else jb.bayes_error(model)

    both = quick_jit(jax.jacfwd(lambda *given: 2 * (jax.grad(error)(*given),), has_aux=True))
    for apart in (0.0, 1.5):
        expected = [(both(step, apart)[1] - both(-step, apart)[1]) / 2e-6 for step in 1e-6 * np.eye(2)]
        assert_allclose(both(np.zeros(2), apart)[0], expected, rtol=1e-6)


@pytest.mark.slow
def test_the_second_derivative_of_chernoffs_bound(x64):
    def bound(t):
        return jb.error_bounds(diagonal([[0], [t]], [[1], [4]], priors=[0.3, 0.7])).chernoff

    both = quick_jit(jax.value_and_grad(jax.grad(bound)))
    assert_allclose(both(2.0)[1], (both(2 + 1e-5)[0] - both(2 - 1e-5)[0]) / 2e-5, rtol=1e-6)


def test_a_float32_sweep_keeps_its_logarithms_and_its_nans():
    def log_error(stretch):
        return jb.analyze(diagonal(stretch * jnp.array([[0, 0], [3.0, 1]]), [[1, 1], [4, 0.25]])).log_error

    logs = quick_jit(jax.vmap(log_error))(jnp.array([10, 32, np.nan]))
    assert logs.dtype == np.float32
    assert_allclose(logs, np.log([PUBLISHED["far"][1], PUBLISHED["farther"][1], np.nan]), rtol=1e-6)


def test_names_and_values_do_not_recompile(compilations):
    first = jb.analyze(diagonal(*DHS))
    compilations.clear()
    assert_array_equal(jb.analyze(diagonal(*DHS, classes=["a", "b"])).confusion, first.confusion)
    assert jb.analyze(TILTED).error != first.error
    assert not compilations


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.analyze(random_model("qda")), "simulate"),
        (lambda: jb.analyze(TILTED, TILTED.replace(classes=["a", "b"])), "classes"),
        (lambda: jb.analyze(TILTED, TILTED.subset([0])), "1 against 2"),
        (lambda: jb.error_reject(jb.Classifier(jb.Gaussian(np.arange(101.0)[:, None], [[1]]))), "on a line"),
        (lambda: jb.roc(TILTED, weights=[1, 2]), "both data and y"),
        (lambda: jb.analyze(TILTED.density), "must be a Classifier"),
        (lambda: jb.analyze(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), TILTED)), "vmap"),
        (lambda: jb.snr(random_model("qda")), "two classes"),
        (lambda: jb.separability(TILTED, "fisher"), "must be one of"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_log_error_has_a_derivative_at_a_prior_of_0():
    # The rule's boundary is at 4. Its first class errs with Q(4), and the truth's second, if it had rows, with Q(3).
    def log_error(share):
        truth = jb.Classifier(jb.Gaussian([[0.0], [7.0]], [[1.0]]), priors=[1 - share, share])
        return jb.analyze(jb.Classifier(jb.Gaussian([[0.0], [8.0]], [[1.0]])), truth).log_error

    assert_allclose(quick_jit(jax.grad(log_error))(0.0), stats.norm.sf(3) / stats.norm.sf(4) - 1, rtol=1e-4)
