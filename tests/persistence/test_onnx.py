"""Exported graphs in ONNX Runtime, against SciPy and against the models that they came from."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from scipy import special, stats

import jbayes as jb
from bench.tables import tables
from jbayes.data.batch import read_batch
from tests import families
from tests.conftest import ROOT
from tests.persistence.runtime import check_export, session_of

LOSS = [[0, 1, 5], [2, 0, 1], [1, 3, 0]]


def rows_of(name, n=40):
    """Rows that the family can produce, without the cost of compiling its sampler."""
    rng, levels = np.random.default_rng(1), families.model_of(name).family.levels
    counts = {"bernoulli": 2, "poisson": 6, "multinomial": 6}.get(name)
    x = rng.integers(counts, size=(n, 4)) if counts else rng.normal(size=(n, 4)) * 1.5
    columns = [rng.choice(own, n) if levels[i] else x[:, i] for i, own in enumerate(families.VALUES)]
    return np.stack(columns, 1).astype(np.float32)


def expected_posterior(name, x, observed=True):
    return special.softmax(families.log_likelihood(name, x, observed) + np.log(families.PRIORS), 1)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_family_against_scipy(name):
    x = rows_of(name, 12)
    x[0, 0], x[1, 1], x[2, 3], x[3] = np.nan, np.inf, -np.inf, np.nan
    exported = jb.to_onnx(families.model_of(name).replace(loss=LOSS, reject_cost=0.6))
    posterior, risk, decision = (session := session_of(exported)).run(None, {"x": x})
    # A few sound rows take no loop, and each bad one must be found by itself.
    for part in slice(4, None), slice(0, 0), *(slice(at, at + 1) for at in range(4)):
        for found, whole in zip(session.run(None, {"x": x[part]}), (posterior, risk, decision), strict=True):
            np.testing.assert_allclose(found, whole[part], atol=1e-6)
    expected = expected_posterior(name, x[4:])
    risks = np.column_stack([expected @ np.transpose(LOSS), np.full(8, 0.6)])
    np.testing.assert_allclose(posterior[4:], expected, atol=1e-6)
    np.testing.assert_allclose(risk[4:], risks, atol=1e-5)
    assert decision.tolist() == [jb.INVALID] * 4 + risks.argmin(1).tolist()
    assert np.isnan(np.hstack([posterior, risk])[:4]).all()


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("qda", "binned_tree"))) for name in families.FAMILIES],
)
def test_missing_features_against_scipy(name):
    x, observed = rows_of(name, 17), np.arange(17)[:, None] >> np.arange(4) & 1 == 0
    x[-1, 0] = np.inf
    session = session_of(jb.to_onnx(families.model_of(name), missing=True))
    posterior, _, decision = session.run(None, {"x": np.where(observed, x, np.nan)})
    expected = expected_posterior(name, x[:-1], observed[:-1])
    np.testing.assert_allclose(posterior[:-1], expected, atol=1e-6)
    assert decision.tolist() == [*expected.argmax(1), jb.INVALID]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lda", "student", "low_rank"])
def test_any_number_of_holes_in_wide_rows(kind):
    rng, d = np.random.default_rng(0), 34
    density = jb.LowRankGaussian(rng.normal(size=(3, d)) / 3, rng.normal(size=(d, 3)), np.ones(d))
    if kind != "low_rank":
        density = density.as_gaussian() if kind == "lda" else jb.StudentT(density.means, density.cov, [3, 5, 9])
    x = np.where(
        rng.random((8, d)).argsort() < np.array([[0, 1, 2, 3, 8, 9, 30, d]]).T, np.nan, rng.normal(size=(8, d))
    )
    check_export(jb.Classifier(density, priors=families.PRIORS), x, missing=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lda", "mixture", "student", "independent", "clusters", "binned_tree"])
def test_the_whole_policy(name):
    x = rows_of(name, 200)
    x[::7, 0], x[::5, 2], x[1, 3], x[2, 0] = np.nan, np.nan, 1e30, np.inf
    calibration = jb.Calibration(0.3, [0.2, -0.5, 0])
    model = families.model_of(name).replace(loss=LOSS, calibration=calibration, outlier_level=0.2, ignored=["b"])
    x[:, 1] = np.resize([np.nan, np.inf, 99], len(x))
    assert {jb.INVALID, 3} < set(check_export(model, x, missing=True)[2])


def test_calibration_ignored_features_and_outliers():
    x = rows_of("lda", 200) * [1, np.nan, 1, 1]
    model = families.model_of("lda").replace(calibration=jb.Calibration(2, [1, 0, 0]), outlier_level=0.05, ignored=[1])
    posterior, _, decision = session_of(jb.to_onnx(model)).run(None, {"x": x.astype(np.float32)})
    scores = families.log_likelihood("lda", x, np.arange(4) != 1)
    expected = special.softmax(scores / 2 + [1, 0, 0] + np.log(families.PRIORS), 1)
    squared = -2 * scores - np.linalg.slogdet(2 * np.pi * np.delete(np.delete(families.COV[0, 0], 1, 0), 1, 1))[1]
    np.testing.assert_allclose(posterior, expected, atol=1e-6)
    assert decision.tolist() == np.where(stats.chi2.sf(squared.min(1), 3) < 0.05, 3, expected.argmax(1)).tolist()
    assert set(decision) == {0, 1, 2, 3}


@pytest.mark.slow
@pytest.mark.parametrize("density", ["lda", "qda", "naive", "student"])
def test_large_offsets_narrow_scales_and_far_outliers(density):
    rng = np.random.default_rng(0)
    y = np.arange(600) % 3
    z = rng.normal(size=(600, 4)) + rng.normal(size=(3, 4))[y]
    x = (z * [1e3, 1e-4, 1e-20, 1e20] + [1.7e9, 100, 0, 0]).astype(np.float32)
    model = jb.fit(x.astype(np.float64), y, density)
    x[:8] = np.where(np.tile(np.eye(4), (2, 1)), np.repeat([3e38, -1e12], 4)[:, None], x[:8])
    assert (check_export(model, x)[2] != jb.INVALID).all()


@pytest.mark.parametrize("scale", [1, 1e-14])
def test_the_centre_is_subtracted_after_the_product_only_if_that_loses_nothing(scale):
    means = np.array([[1, 0, 0, 0], [1 + 8 * scale, 1, 0, 0]])
    model = jb.Classifier(jb.Gaussian(means, np.diag([(4 * scale) ** 2, 1, 1, 1])))
    x = np.array([[1, 2.5, 0, 0], [1, 3, 7, 0], [1, 0, 0, np.inf]], np.float32)
    posterior, _, decision = session_of(jb.to_onnx(model)).run(None, {"x": x})
    log_odds = x[:2, 1] - 0.5 - ((means[1, 0] - 1) / (4 * scale)) ** 2 / 2
    np.testing.assert_allclose(posterior[:2, 1], special.expit(log_odds), atol=1e-6)
    assert decision[2] == jb.INVALID


@pytest.mark.parametrize(
    ("loss", "decisions"),
    [
        # Both risks that matter underflow, so only logarithms tell them apart.
        ([[0, 1, 0], [0, 0, 1]], [1, 1, 0]),
        ([[0, 1, np.inf], [9, 9, 9]], [1, 1, 1]),
        ([[0, 1e-60, 1e-60], [1e-60, 0, 1e-60]], [0, 0, 1]),
        ([[0, 1e60, 1e60], [1e60, 0, 1e60]], [0, 0, 1]),
    ],
)
def test_extreme_losses(loss, decisions):
    model = jb.Classifier(jb.Gaussian([[0.0], [1.0], [2.0]], [[1.0]]), loss=loss, actions=["a", "b"])
    x = np.array([[-2000], [-200], [3]], np.float32)
    assert session_of(jb.to_onnx(model)).run(None, {"x": x})[2].tolist() == decisions


def test_any_number_of_rows(fish):
    session = session_of(exported := jb.to_onnx(fish))
    for n in (0, 1, 4000, 4001, 12_345):
        x = np.linspace(0, 12, n, dtype=np.float32)[:, None]
        x[5::1000] = np.nan
        posterior, risk, decision = session.run(["posterior", "risk", "decision"], {"x": x})
        assert (posterior.dtype, risk.shape, decision.dtype) == (np.float32, (n, len(fish.actions)), np.int64)
        np.testing.assert_allclose(posterior, fish.posterior(x.astype(float)), atol=1e-6)
        np.testing.assert_array_equal(decision, fish.decide(x.astype(float)))
    assert [(each.domain, each.version) for each in exported.opset_import] == [("", 17)]
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("x", "tensor(float)", ["rows", 1])
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_graph_means_the_same_to_the_reference_implementation():
    x = rows_of("clusters", 5)
    x[0, 0] = np.nan
    exported = jb.to_onnx(families.model_of("clusters"))
    for pair in zip(
        *(each.run(None, {"x": x}) for each in (ReferenceEvaluator(exported), session_of(exported))), strict=True
    ):
        np.testing.assert_allclose(*pair, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [1, 2, 200])
def test_few_and_many_classes(n_classes):
    rng = np.random.default_rng(0)
    model = jb.Classifier(jb.Gaussian(rng.normal(size=(n_classes, 3)) * 9, np.eye(3)), reject_cost=0.3)
    check_export(model, rng.normal(size=(300, 3)) * 9)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_rows_times_classes_times_features(tmp_path):
    rng = np.random.default_rng(0)
    model = jb.Classifier(jb.Gaussian(rng.normal(size=(20, 32)), np.tile(np.eye(32), (20, 1, 1))))
    jb.to_onnx(model, tmp_path / "m.onnx")
    code = """import numpy as np, onnxruntime
def peak(): return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) / 1000
session, x = onnxruntime.InferenceSession("m.onnx"), np.ones((100_000, 32), "f4")
before = peak(); session.run(None, {"x": x}); print(peak() - before)"""
    grown = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True).stdout
    # The outputs take 17 MB, and one tensor of whitened rows would take 512.
    assert float(grown) < 80


def test_wide_counts_with_one_bad_cell():
    rng = np.random.default_rng(0)
    p, x = rng.dirichlet(np.ones(60), 2), rng.poisson(1, (9, 60)).astype(np.float32)
    x[:5, 7] = -1e-30, np.nan, np.inf, -np.inf, -0.0
    posterior, _, decision = check_export(jb.Classifier(jb.Multinomial(p)), x)
    assert (decision == jb.INVALID).tolist() == [True] * 4 + [False] * 5
    np.testing.assert_allclose(posterior[4:], special.softmax(x[4:] @ np.log(p).T, 1), atol=1e-6)


def test_a_row_that_no_component_can_produce_is_invalid():
    x = rows_of("clusters", 40)
    x[::2, 1] = 5
    decision = session_of(jb.to_onnx(families.model_of("clusters"))).run(None, {"x": x})[2]
    assert (decision == jb.INVALID).tolist() == [True, False] * 20


def test_levels_that_float32_rounds():
    table = [[0.9, 0.05, 0.05], [0.1, 0.1, 0.8]]
    session = session_of(jb.to_onnx(jb.Classifier(jb.Categorical([table], [[0.1, 5, 2**24 + 1]]))))
    assert session.run(None, {"x": np.array([[0.1], [2**24 + 1], [0.2]], np.float32)})[2].tolist() == [0, 1, -1]
    with pytest.raises(ValueError, match="feature 'zip': float32 cannot tell its levels apart"):
        jb.to_onnx(jb.Classifier(jb.Categorical([table], [[0, 2**24, 2**24 + 1]]), features=["zip"]))


class Gamma(jb.Family):
    shapes: jax.Array

    def log_prob(self, x, observed=True):
        return jnp.where(observed, jax.scipy.stats.gamma.logpdf(x, self.shapes), 0).sum(1)


class Plain:
    n_classes = n_features = 2

    def __init__(self, log_prob):
        self.log_prob = lambda x: log_prob(x)


def test_a_users_own_density():
    shapes, x = np.array([[1.5, 4], [3, 2]]), np.array([[1, 2], [4, 0.5], [-1, 1], [np.nan, 3]], np.float32)
    posterior, _, decision = session_of(jb.to_onnx(jb.Classifier(Gamma(shapes)), missing=True)).run(None, {"x": x})
    terms = np.nan_to_num(stats.gamma.logpdf(x[[0, 1, 3], None], shapes))
    np.testing.assert_allclose(posterior[[0, 1, 3]], special.softmax(terms.sum(2), 1), atol=1e-6)
    assert decision[2] == jb.INVALID


def test_a_nan_that_a_users_density_makes_of_a_finite_row():
    model = jb.Classifier(Plain(lambda x: jnp.stack([jnp.log(x).max(), 0.0])))
    assert check_export(model, [[-1, 2], [2, -1], [0.5, 0.25]])[2].tolist() == [jb.INVALID, jb.INVALID, 1]


def test_a_users_loop_never_sees_infinity():
    def halvings(x):
        return x * jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x[0], 0))[1]

    x = np.array([[8, 7], [np.inf, 1]], np.float32)
    posterior, _, decision = session_of(jb.to_onnx(jb.Classifier(Plain(halvings)))).run(None, {"x": x})
    np.testing.assert_allclose(posterior[0], special.softmax([24, 21]), atol=1e-6)
    assert decision.tolist() == [0, jb.INVALID]


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    for model, message in [
        (jb.Classifier(Plain(jax.scipy.special.i0e)), "cannot export Plain to ONNX: its formula needs .* bessel_i0e"),
        (jb.Classifier(Plain(lambda x: jnp.fft.fft(x).real)), "on complex128"),
        (jb.Classifier(Plain(lambda x: jax.pure_callback(np.sin, x, x, vmap_method="sequential"))), "pure_callback"),
        (families.model_of("poisson").replace(outlier_level=0.1), "outliers are judged by distance"),
        (families.model_of("lda").density, "takes a Classifier, not a Gaussian"),
    ]:
        with pytest.raises(ValueError, match=message):
            jb.to_onnx(model, tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="cannot integrate features out"):
        jb.to_onnx(jb.Classifier(jb.Posteriors([0.5, 0.5])), missing=True)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(jb.to_onnx)(families.model_of("lda"))
    assert not list(tmp_path.iterdir())
    # Of the parameters alone, any operation will do.
    jb.to_onnx(jb.Classifier(Plain(lambda x: x * jax.scipy.special.i0e(np.ones(2)))))


def test_the_command(cli):
    jb.save(model := families.model_of("independent").replace(classes=["é", "b", "c"], ignored=["d"]), "m.jbayes")
    assert "gets the decision -1" in cli("export", "m.jbayes", "-o", "m.onnx", "--reject-cost", 0.25).out
    exported = onnx.load("m.onnx")
    assert exported == jb.to_onnx(model.replace(reject_cost=0.25))
    assert {entry.key: json.loads(entry.value) for entry in exported.metadata_props} == {
        "features": ["a", "b", "c", "d"],
        "levels": [None, ["a", "b", "c"], [7, -2, 3.5], None],
        "ignored": [3],
        "classes": ["é", "b", "c"],
        "actions": ["é", "b", "c", "reject"],
        "missing": "invalid",
    }
    assert "--overwrite" in cli("export", "m.jbayes", "-o", "m.onnx", status=2).err
    assert "is an input" in cli("export", "m.jbayes", "-o", "m.jbayes", "--overwrite", status=2).err
    Path("policy.toml").write_text('priors = {column = "region", values = {north = [0.5, 0.5]}}')
    refused = cli("export", ROOT / "configs/fish.toml", "-o", "n.onnx", "--policy", "policy.toml", status=2)
    assert "depend on a column" in refused.err
    assert "NaN is integrated out. A" in cli("export", ROOT / "configs/fish.toml", "-o", "n.onnx", "--missing").out


def test_without_the_extra_it_says_what_to_install(fish, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "jbayes.persistence.onnx.graph", raising=False)
    with pytest.raises(ImportError, match='pip install "onnx"'):
        jb.to_onnx(fish)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jbayes.FitWarning")
@pytest.mark.parametrize("name", ["alon", "german", "ionosphere", "mushrooms", "penguins", "spambase", "vowel"])
def test_the_default_fit_of_public_tables(name, data):
    frame, y = tables()[name]()
    model = jb.fit(frame, y)
    check_export(model, read_batch(frame[::7], model.schema).rows[:], missing=frame.isna().any(axis=None))
