from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jbayes as jb
from jbayes import plot
from jbayes.plot.canvas import offscreen_axes
from tests.conftest import ROOT

FISH, CATCH = ROOT / "configs/fish.toml", ROOT / "configs/catch.toml"


@pytest.fixture
def ax():
    return offscreen_axes()


def area(path):
    x, y = path.vertices.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_shaded_area_is_the_error(fish, ax):
    assert plot.densities(fish, ax=ax) is ax
    shaded = sum(area(path) for each in ax.collections if each.get_hatch() == "xxxx" for path in each.get_paths())
    # The likelihood ratio is exp(16.5 - 3x), and the actions change where it is 13.5 and 0.375.
    low, high = (16.5 - np.log([13.5, 0.375])) / 3
    assert shaded == pytest.approx(0.6 * stats.norm.cdf(low, 7) + 0.4 * stats.norm.sf(high, 4), rel=0.01)
    x, y = ax.lines[0].get_data()
    assert_allclose(y, 0.4 * stats.norm.pdf(x, 4))
    assert legend(ax) == ["salmon", "sea bass", "reject", "error"]


def test_categories_are_bars(ax):
    model = jb.Classifier(jb.Categorical([[[0.9, 0.1], [0.2, 0.8]]], levels=[["pink", "grey"]]))
    plot.densities(model, limits=(0, 1), ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["pink", "grey"]
    assert_allclose([bar.get_height() for bar in ax.patches if bar.get_hatch()], [0.05, 0.1])


def test_regions_lie_where_the_rule_has_them(ax):
    model = jb.load(CATCH)
    plot.regions(model, ["width", "lightness"], ax=ax)
    points = np.random.default_rng(0).uniform([2, 13], [9, 21], (300, 2))
    normals = map(stats.multivariate_normal, model.density.means, model.density.cov)
    joint = np.array([normal.pdf(points) for normal in normals]).T * model.priors
    doubt = 1 - joint.max(1) / joint.sum(1)
    expected, clear = np.where(doubt > 0.2, 3, joint.argmax(1)), abs(doubt - 0.2) > 0.02
    drawn = [each.get_paths()[0].contains_points(points[clear, ::-1]) for each in ax.collections if each.filled]
    assert_array_equal(drawn, expected[clear] == np.arange(4)[:, None])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("width", "lightness")


def test_the_best_feature_is_the_default(ax):
    model = jb.Classifier(jb.Gaussian([[0, 0, 0], [1, 3, 0]], np.eye(3)))
    assert plot.densities(model, ax=ax).get_xlabel() == "feature 1"
    counts = jb.Classifier(jb.Poisson([[1, 2], [1, 5]]), ignored=[0])
    assert plot.densities(counts, limits=(0, 9), ax=ax).get_xlabel() == "feature 1"


def test_curves_share_axes(fish, ax):
    for label in ("one", None, "_two"):
        plot.roc(jb.roc(fish), label=label, ax=ax)
    x, y = ax.lines[0].get_data()
    assert_allclose(y[x < 0.99], stats.norm.sf(stats.norm.isf(x[x < 0.99]) - 3), atol=1e-9)
    assert legend(ax) == ["one", "_two"]
    assert len({line.get_color() for line in ax.get_legend().legend_handles}) == 2


def test_the_error_reject_curve_joins_only_near_points(fish, ax):
    rates, errors = plot.error_reject(jb.error_reject(fish.replace(priors=None)), ax=ax).lines[0].get_data()
    # Rows within some distance of the midpoint are rejected, and the means lie 1.5 from it.
    distance = stats.norm.isf(errors) - 1.5
    assert_allclose(rates, stats.norm.sf(1.5 - distance) - errors, atol=1e-9)
    assert np.diff(rates).max() < 0.1


def test_error_against_snr(fish, ax):
    exact, simulated, own = plot.error_against_snr(fish.replace(priors=None), n=1e4, ax=ax).lines
    assert_allclose(exact.get_ydata(), stats.norm.sf(exact.get_xdata()))
    assert_allclose(simulated.get_ydata(), exact.get_ydata(), rtol=0.1)
    assert_allclose(own.get_xydata(), [[1.5, stats.norm.sf(1.5)]])


def test_best_against_k_on_a_new_figure():
    model = jb.Classifier(jb.Gaussian([[0, 0, 0], [6, 8, 0]], np.eye(3)))
    ax = plot.best_against_k(jb.select_features(model, [2, 3]))
    assert ax is pyplot.gca()
    pyplot.close(ax.figure)
    assert_allclose(ax.lines[0].get_xydata(), [[2, 5], [3, 5]])


def test_confusion_has_a_row_for_each_action(fish, ax):
    report = jb.evaluate(fish, [[1.0], [1.0], [5.3], [1.0], [9.0]], ["salmon"] * 3 + ["sea bass"] * 2)
    plot.confusion(fish, report, ax=ax)
    assert_allclose(ax.images[0].get_array(), [[2 / 3, 0.5], [0, 0.5], [1 / 3, 0]])
    assert [text.get_text() for text in ax.texts] == list("210110")
    assert [label.get_text() for label in ax.get_yticklabels()] == ["salmon", "sea bass", "reject"]


@pytest.mark.parametrize("kind", ["regions", "confusion"])
def test_many_long_names_stay_text_inside_the_figure(kind, ax):
    classes = [f"_$\\bad{{ $ \x1b{'long ' * 30}{index}" for index in range(24)]
    means = np.random.default_rng(0).normal(size=(24, 2)) * 5
    model = jb.Classifier(jb.Gaussian(means, np.eye(2)), classes=classes, features=classes[:2])
    if kind == "regions":
        plot.regions(model, limits=[(-10, 10)] * 2, ax=ax)
    else:
        plot.confusion(model, jb.evaluate(model, means, classes), ax=ax)
    FigureCanvasAgg(ax.figure).draw()
    drawn, whole = ax.figure.get_tightbbox(), ax.figure.bbox_inches
    assert (drawn.min >= whole.min).all()
    assert (drawn.max <= whole.max).all()
    assert ax.get_position().width > 0.4


def test_the_command_draws_labelled_rows(cli, monkeypatch):
    drawn = []
    monkeypatch.setattr("jbayes.plot.canvas.save", lambda ax, path: drawn.append(ax))
    rows = pd.DataFrame({"width": [17, 19, 15, 16], "kind": ["salmon", "trout", "trout", None], "lightness": range(4)})
    rows.to_csv("rows.csv", index=False, sep=";")
    cli("plot", CATCH, "--data", "rows.csv", "--label", "kind", "-o", "rows.png", "--title", "$ and $")
    assert [line.get_xydata().tolist() for line in drawn[0].lines] == [[[0, 17]], [], [[1, 19], [2, 15]]]
    assert drawn[0].get_title() == "$ and $"


@pytest.mark.slow
def test_the_command_measures_on_rows_and_simulates_what_has_no_exact_form(cli, monkeypatch):
    drawn = []
    monkeypatch.setattr("jbayes.plot.canvas.save", lambda ax, path: drawn.append(ax))
    Path("rows.csv").write_text("lightness,y\n6,sea bass\n6,sea bass\n6,sea bass\n6,salmon\n6,\n")
    rows = "--data", "rows.csv", "--label", "y", "-o", "a.png"
    assert "left out 1 row(s)" in cli("plot", FISH, "--kind", "reliability", *rows).err
    assert_allclose(drawn.pop().lines[0].get_xydata(), [[1 / (1 + np.exp(-1.5) / 1.5), 0.75]], atol=1e-6)
    cli("plot", FISH, "--kind", "roc", *rows)
    assert_array_equal(*drawn.pop().lines[0].get_data())
    # With so many degrees of freedom the classes are all but normal.
    jb.save(jb.Classifier(jb.StudentT([[0, 0, 0], [2, 0, 0]], np.eye(3), [1e4, 2e4])), "model")
    for kind in "roc", "error-reject", "confusion":
        assert "from 10,000 samples" in cli("plot", "model", "--kind", kind, "-n", "1e4", "-o", "a.png").err
    assert drawn[-1].images[0].get_array()[0, 1] == pytest.approx(stats.norm.sf(1), abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--kind", "pie"], "--kind is 'pie'"),
        (["--kind", "roc"], "needs two classes"),
        (["--kind", "densities", "--features", "0,1"], "shows 1 feature"),
        (["--features", "weight"], "no feature 'weight'"),
        (["--kind", "snr", "--features", "width"], "does not apply"),
        (["--data", "rows.csv"], "--label"),
        (["-o", "figure.jpeg"], "'.png'"),
    ],
)
def test_bad_options_write_nothing(cli, options, message):
    assert message in cli("plot", CATCH, "-o", "figure.png", *options, status=2).err
    assert not list(Path().iterdir())


def test_bad_arguments(fish, ax):
    with pytest.raises(ValueError, match=r"needs the result of jb\.roc"):
        plot.roc(fish, ax=ax)
    for draw in plot.chart, plot.draw:
        with pytest.raises(ValueError, match=r"jb\.run_study\(config\)\.chart"):
            draw(fish)
    with pytest.raises(ValueError, match="limits is"):
        plot.densities(fish, limits=(3, 1), ax=ax)
    with pytest.raises(ValueError, match="plot its densities"):
        plot.regions(fish, ax=ax)
