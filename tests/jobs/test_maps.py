"""Class maps and posteriors as GeoTIFF, and the commands on images."""

import json
import os
import resource
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jbayes as jb
from jbayes.data.raster import geotiff
from jbayes.data.raster.legend import Legend
from tests.images import CODES, CUBE, LABELS, MODEL, PLACE, X, Y, read, small_windows, unrelated_fields, virtual, write  # noqa: F401
from tests.store import SECRETS

pytestmark = pytest.mark.usefixtures("small_windows")

JOINT = [
    multivariate_normal(X[j == Y].mean(0), np.cov(X[j == Y].T)).logpdf(CUBE) + np.log(np.mean(j == Y)) for j in CODES
]
POSTERIOR = softmax(np.stack(JOINT, -1), -1)
EDGE = np.indices(LABELS.shape).sum(0) < 40


def edged():
    return write("edged.tif", CUBE * ~EDGE[..., None], nodata=0)


def legend(facts):
    return {int(key[6:]): name for key, name in facts["tags"].items() if key.startswith("CLASS_")}


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_maps_hold_the_class_codes_and_posteriors_on_the_grid_of_the_image():
    seen = []
    outputs = ["posterior", "label", "n_missing"]
    report = jb.score_files(MODEL, edged(), "map.tif", outputs, top=2, on_progress=lambda *pair: seen.append(pair))
    (codes, facts), (posterior, other) = read("map.tif"), read("map_posterior.tif")
    assert_array_equal(codes, CODES[POSTERIOR.argmax(-1)] * ~EDGE)
    assert_allclose(posterior, np.where(EDGE[..., None], np.nan, POSTERIOR), atol=1e-4)
    assert_array_equal(read("map_top.tif")[0], CODES[np.argsort(-POSTERIOR)[..., :2]] * ~EDGE[..., None])
    assert_array_equal(read("map_n_missing.tif")[0], -1 * EDGE)
    assert (facts["dtype"], facts["nodata"], legend(facts)) == ("uint8", 0, {2: "2", 5: "5", 9: "9"})
    assert other["descriptions"] == ("posterior_2", "posterior_5", "posterior_9")
    assert all(own[key] == PLACE[key] for own in (facts, other) for key in PLACE)
    assert json.loads(facts["tags"]["jbayes"]) == report.provenance
    assert_array_equal(report.counts, np.bincount(codes.ravel())[CODES])
    assert len(seen) > 3
    assert seen[-1] == (LABELS.size, LABELS.size)


def test_text_classes_rejection_and_no_data_have_their_own_codes_and_a_legend():
    names = ["corn", "<forêt & co>", "1"]
    jb.score_files(MODEL.replace(classes=names, reject_cost=0.05), edged(), "map.tif")
    codes, facts = read("map.tif")
    assert legend(facts) == {2: "corn", 3: "<forêt & co>", 1: "1", 255: "reject"}
    expected = np.where(POSTERIOR.max(-1) < 0.95, 255, np.array([2, 3, 1])[POSTERIOR.argmax(-1)]) * ~EDGE
    assert_array_equal(codes, expected)
    assert set(np.unique(codes)) == {0, 1, 2, 3, 255}
    categories = [each.text for each in ElementTree.parse("map.tif.aux.xml").iter("Category")]
    assert {code: name for code, name in enumerate(categories) if name} == legend(facts)
    with rasterio.open("map.tif") as dataset:
        assert len({dataset.colormap(1)[code] for code in np.unique(codes)}) == 5
    # What described the old map must not be shown for the new one.
    Path("map.tif.ovr").write_text("overviews")
    jb.score_files(MODEL, "scene.tif", "map.tif", overwrite=True)
    assert [path.name for path in Path().glob("map*")] == ["map.tif"]


@pytest.mark.parametrize(
    ("names", "codes", "nodata", "dtype"),
    [
        ([0, 1], [0, 1, 254], 255, "uint8"),
        ([False, True], [0, 1, 254], 255, "uint8"),
        ([0, 255, 254.0], [0, 255, 254, 252], 253, "uint8"),
        ([-1, 1], [-1, 1, 32767], 0, "int16"),
        ([111, 523], [111, 523, 65535], 0, "uint16"),
        (["007", 0.5, 2**60], [1, 2, 3, 255], 0, "uint8"),
        (range(255), [*range(255), 65534], 65535, "uint16"),
        ([0, 2**40], [0, 2**40, 2**53 - 1], 2**53, "int64"),
    ],
)
def test_codes_never_collide(names, codes, nodata, dtype):
    found = Legend.of([*names, "reject"], len(names))
    assert (list(found.codes), found.nodata, found.dtype) == (codes, nodata, dtype)


def test_classes_that_were_given_names_keep_their_codes(cli):
    names = "--relabel", "2=water", "--relabel", "5=corn", "--relabel", "9=bare"
    cli("fit", "scene.tif", "--label", "labels.tif", "--density", "qda", *names, "-o", "named.jbayes")
    cli("calibrate", "named.jbayes", "scene.tif", "--label", "labels.tif", "-o", "calibrated.jbayes")
    assert jb.load("calibrated.jbayes").codes == (9, 5, 2)
    cli("score", "named.jbayes", "scene.tif", "-o", "map.tif", "--reject-cost", "0.9")
    codes, facts = read("map.tif")
    assert_array_equal(codes, CODES[POSTERIOR.argmax(-1)])
    assert legend(facts) == {2: "water", 5: "corn", 9: "bare", 255: "reject"}
    for relabel, expected in ({9: "crop", 5: "crop"}, {"2": 2, "crop": 5}), ({2: "w", 5: 2}, {"2": 2, "9": 9, "w": 1}):
        model = jb.fit_files("scene.tif", "labels.tif", "lda", relabel=relabel)
        assert dict(zip(model.classes, model.codes, strict=True)) == expected


def test_a_label_image_is_read_by_the_codes_of_the_model():
    def counts(model, labels, **options):
        return jb.evaluate_files(model, "scene.tif", labels, probabilities=False, **options).counts

    expected, named = counts(MODEL, "labels.tif"), MODEL.replace(classes=["water", "5", "bare"], codes=CODES)
    assert_array_equal(counts(named, "labels.tif"), expected)
    from_zero = write("z.tif", np.where(LABELS, LABELS - 2, 255).astype(np.uint8), nodata=255)
    assert_array_equal(counts(named.replace(codes=CODES - 2), from_zero), expected)
    other = write("other.tif", np.where(LABELS == 9, 7, LABELS))
    assert_array_equal(counts(named, other, relabel={7: "bare"}), expected)
    with pytest.raises(ValueError, match=r"^other.tif: label 7 is not among the classes"):
        counts(named, other)
    # An image that has another code for a class does not have the model's for it too.
    with pytest.raises(ValueError, match=r"^labels.tif: label 9 is not among"):
        counts(named, "labels.tif", relabel={7: "bare"})


def test_a_background_that_is_not_zero_is_not_taken_for_a_class():
    def classes(labels, relabel=None):
        return jb.fit_files("scene.tif", write("y.tif", labels.astype(np.int16)), "lda", relabel=relabel).classes

    for fill in 255, -9999:
        with pytest.raises(ValueError, match=f"% of y.tif is {fill}, a usual mark for no data"):
            classes(labels := np.where(LABELS, LABELS, np.int16(fill)))
        assert classes(labels, {fill: None}) == (2, 5, 9)
        assert len(classes(labels, {fill: fill})) == 4
    assert classes(np.where(LABELS == 9, 255, LABELS)) == (2, 5, 255)
    with pytest.raises(ValueError, match="holds 0, and has another mark"):
        classes(np.where(LABELS, LABELS - 2, 255), {255: None})
    with pytest.warns(jb.FitWarning, match="is the class 99, and no pixel is unlabelled"):
        classes(np.where((LABELS > 0) & (np.arange(91) < 20), LABELS, 99))


@pytest.mark.parametrize(
    ("name", "profile"),
    [("y.jpg", {"driver": "JPEG"}), ("y.tif", {"compress": "jpeg"}), ("y.tif", {"compress": "lerc", "max_z_error": 2})],
)
def test_labels_and_groups_with_lossy_compression_are_refused(name, profile):
    write(name, LABELS.astype(np.uint8), **profile)
    for uses in {"label": name}, {"label": "labels.tif", "groups": name}:
        with pytest.raises(ValueError, match=f"{name} has lossy compression"):
            jb.fit_files("scene.tif", density="lda", **uses)


def test_a_band_of_a_vrt_is_lossy_by_its_own_sources():
    virtual("stack.vrt", [write("x.jpg", (CUBE[..., 0] // 8).astype(np.uint8), driver="JPEG"), "labels.tif"])
    assert jb.fit_files("stack.vrt", "2", density="lda").classes == (2, 5, 9)
    with pytest.raises(ValueError, match="has lossy compression"):
        jb.fit_files("stack.vrt", "1", density="lda")


def test_a_model_that_cannot_leave_out_a_band_says_so(cli):
    jb.save(jb.from_sklearn(LinearDiscriminantAnalysis().fit(X, Y)), "model.jbayes")
    cube = CUBE.copy()
    cube[:2, :, 1] = 0
    said = cli("score", "model.jbayes", write("a.tif", cube, nodata=0), "-o", "map.tif").err
    assert "182 row(s) lack a feature, which this model cannot do without" in said
    assert_array_equal(read("map.tif")[0] == 0, cube[..., 1] == 0)


def test_control_points_odd_systems_and_no_coordinates_are_kept():
    points = [GroundControlPoint(*each) for each in [(0, 0, 10, 50), (0, 91, 11, 50), (70, 0, 10, 49)]]
    jb.score_files(MODEL, write("a.tif", CUBE, gcps=points, crs="EPSG:4326", transform=None), "a_map.tif")
    found, crs = read("a_map.tif")[1]["gcps"]
    assert ([(own.row, own.col, own.x, own.y) for own in found], crs) == (
        [(p.row, p.col, p.x, p.y) for p in points],
        "EPSG:4326",
    )
    terms = {f"{axis}_{part}_coeff": [1.0] * 20 for axis in ("line", "samp") for part in ("num", "den")}
    terms |= {f"{axis}_{part}": 7.0 for axis in ("height", "lat", "long", "line", "samp") for part in ("off", "scale")}
    jb.score_files(MODEL, write("r.tif", CUBE, rpcs=RPC(**terms), crs=None, transform=None), "r_map.tif")
    assert terms.items() <= read("r_map.tif")[1]["rpcs"].to_dict().items()
    # GeoTIFF has no keys for this one.
    rotated = rasterio.CRS.from_proj4("+proj=ob_tran +o_proj=longlat +o_lat_p=39 +o_lon_p=0 +lon_0=18 +R=6371229")
    jb.score_files(MODEL.replace(classes=list("uvw")), write("b.tif", CUBE, crs=rotated), "b_map.tif")
    assert "o_lat_p=39" in read("b_map.tif")[1]["crs"].to_proj4()
    jb.score_files(MODEL, write("c.tif", CUBE, crs=None, transform=None), "c_map.tif")
    assert read("c_map.tif")[1]["crs"] is None
    assert not list(Path().glob(".*"))


@contextmanager
def files_of_at_most(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_job_that_fails_leaves_the_earlier_maps_and_nothing_else():
    def score(data):
        jb.score_files(MODEL.replace(classes=list("uvw")), data, "map.tif", ["label", "posterior"], overwrite=True)

    score("scene.tif")
    Path("cut.tif").write_bytes(Path("scene.tif").read_bytes()[:-9000])
    before = files()
    with pytest.raises(ValueError, match=r"cut\.tif: it cannot be read"):
        score("cut.tif")
    assert files() == before
    # The last byte is written only when the file is closed.
    for size in 300, 40_000, len(before["map_posterior.tif"]) - 1:
        with pytest.raises(OSError, match=r"cannot write map.*File too large"), files_of_at_most(size):
            score("scene.tif")
        assert files() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "map.parquet"], "written as GeoTIFF"),
        (["-o", "scene.tif", "--overwrite"], "is an input"),
        (["-o", "labels.tif"], "labels.tif exists"),
        (["-o", "old.tif", "--outputs", "label,risk"], "old_risk.tif exists"),
        (["-o", "map.tif", "--keep", "1"], "no columns or partitions to keep"),
        (["-o", "map.tif", "--ignore", "0"], "has no band '0': its bands are 1 to 4"),
    ],
)
def test_outputs_that_cannot_be_written_are_refused(cli, options, message):
    jb.save(MODEL, "model.jbayes")
    Path("old_risk.tif").touch()
    before = files()
    assert message in cli("score", "model.jbayes", "scene.tif", *options, status=2).err
    assert files() == before


def test_no_output_replaces_an_image_of_labels_weights_or_a_policy(cli):
    jb.save(MODEL, "model.jbayes")
    write("y.png", LABELS, driver="PNG")
    write("map_risk.tif", np.ones_like(LABELS))
    before, policy = files(), {"priors": {"column": "map_risk.tif", "values": {1: [0.2, 0.3, 0.5]}}}
    for path in "map_risk.tif", "map.tif":
        with pytest.raises(ValueError, match=r"map_risk\.tif is an input"):
            jb.score_files(MODEL, "scene.tif", path, ["label", "risk"], policy=policy, overwrite=True)
    for command in [
        "calibrate --label y.png",
        "calibrate --label labels.tif --weights y.png",
        "operating-point --reject-rate 0.1 --label y.png",
        "adapt-priors --weights y.png",
        "add-profile --weights y.png",
        "plot --label y.png --data",
    ]:
        name, *options = command.split()
        said = cli(name, "model.jbayes", *options, "scene.tif", "-o", "y.png", "--overwrite", status=2).err
        assert "y.png is an input" in said
    fit = "fit", "scene.tif", "--label", "labels.tif", "--groups", "y.png"
    assert "y.png is an input" in cli(*fit, "-o", "y.png", "--overwrite", status=2).err
    assert files() == before


def numbers(report):
    """All of a JSON report's values but its timings."""
    if isinstance(report, dict):
        return [own for key, value in report.items() if key != "seconds" for own in numbers(value)]
    return [own for value in report for own in numbers(value)] if isinstance(report, list) else [report]


@pytest.mark.parametrize(
    "command",
    [
        "fit {} --density qda -o new.jbayes --overwrite",
        "evaluate model.jbayes {}",
        "select {} -k 2 --top 3 --exclude band_1_of_4 --criterion bhattacharyya --folds 0",
        "cross-validate {} --density lda --groups fields.tif --folds 3",
        "calibrate model.jbayes {} -o new.jbayes --overwrite",
        pytest.param(
            "operating-point model.jbayes {} --reject-rate 0.1 -o new.jbayes --overwrite", marks=pytest.mark.slow
        ),
        pytest.param("drift model.jbayes {}", marks=pytest.mark.slow),
    ],
)
def test_commands_give_what_they_give_for_the_same_pixels_as_a_table(cli, command):
    fields, kept = np.indices(LABELS.shape)[1] // 7, ~EDGE & ((LABELS > 0) | command.startswith("drift"))
    write("fields.tif", fields.astype(np.uint8))
    table = pd.DataFrame(CUBE[kept], columns=[f"band_{number}_of_4" for number in range(1, 5)])
    table.assign(y=LABELS[kept], **{"fields.tif": fields[kept]} if "fields" in command else {}).to_parquet(
        "rows.parquet"
    )
    jb.save(jb.fit_files("scene.tif", "labels.tif", "qda"), "model.jbayes")
    given = [edged(), "rows.parquet"]
    if not command.startswith("drift"):
        given = [f"{given[0]} --label labels.tif", f"{given[1]} --label y"]
    ours, theirs = (cli(*command.format(data).split(), "--json").json for data in given)
    assert numbers(ours) == [pytest.approx(own, rel=1e-6) if type(own) is float else own for own in numbers(theirs)]


def test_transform_writes_the_axes_as_bands(cli):
    jb.save(model := jb.fit(X, Y, "lda"), "model.jbayes")
    cli("transform", "model.jbayes", edged(), "-o", "axes.tif")
    assert_allclose(read("axes.tif")[0], np.where(EDGE[..., None], np.nan, model.transform(CUBE)), atol=1e-3)


def test_the_report_of_a_map_names_a_band_that_has_moved(cli):
    cli("fit", "scene.tif", "--label", "labels.tif", "--density", "qda", "-o", "model.jbayes")
    assert "band_" not in cli("score", "model.jbayes", "scene.tif", "-o", "same.tif").err
    moved = write("moved.tif", CUBE * np.array([1, 1, 3, 1], np.uint16))
    assert "band_3_of_4" in cli("score", "model.jbayes", moved, "-o", "map.tif").err


@pytest.mark.slow
def test_a_cluster_gives_the_same_model_and_map(cluster):
    model = jb.fit_files(edged(), "labels.tif", "qda", executor=cluster)
    assert_allclose(model.density.cov, jb.fit_files("edged.tif", "labels.tif", "qda").density.cov)
    jb.score_files(MODEL, "edged.tif", "map.tif", executor=cluster)
    assert_array_equal(read("map.tif")[0], CODES[POSTERIOR.argmax(-1)] * ~EDGE)


def test_a_question_about_label_zero_names_the_option_that_answers_it(cli):
    fit = "fit", "scene.tif", "--label", write("y.tif", LABELS // 9), "--density", "lda", "-o", "model.jbayes"
    assert "--relabel 0=0 if 0 is a class, or --relabel 0= if" in cli(*fit, status=2).err
    assert cli(*fit, "--relabel", "0=0", "--json").json["classes"] == [0, 1]
    write("y.tif", np.where(LABELS, LABELS, np.int16(-1)))
    assert "--relabel -1=-1 if -1 is a class, or --relabel -1= if" in cli(*fit, "--overwrite", status=2).err
    assert cli(*fit, "--overwrite", "--relabel", "-1=", "--json").json["classes"] == [2, 5, 9]


def test_validation_holds_out_patches_across_windows(cli):
    cube, labels = unrelated_fields()
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    given, y = (write("x.tif", cube, **tiles), "--label", write("y.tif", labels)), np.ma.masked_equal(labels, 0)
    command = "cross-validate", *given, "--density", "lda"
    assert "5 folds of 36 patches" in cli(*command).out
    assert cli(*command, "--json").json["error"]["value"] == pytest.approx(
        jb.cross_validate(cube, y, "lda").error.value
    )
    found = cli("select", *given, "-k", "29", "--folds", "4", "--json").json["cross_validation"]["error"]["value"]
    assert found == pytest.approx(jb.cross_validate_selection(cube, y, 29, folds=4).value)


def test_the_default_fit_is_calibrated_on_patches_across_windows():
    cube, labels = unrelated_fields()
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16}
    model = jb.fit_files(write("x.tif", cube, **tiles), write("y.tif", labels))
    assert model.posterior(np.random.default_rng(1).normal(size=(500, 30))).max(1).mean() < 0.65


@pytest.mark.slow
def test_a_map_goes_to_a_store_and_an_image_does_not_come_from_one(bucket):
    jb.score_files(MODEL.replace(classes=list("uvw")), "scene.tif", bucket("maps/map.tif"), ["label", "risk"])
    assert bucket.keys() == ["maps/map.tif", "maps/map.tif.aux.xml", "maps/map_risk.tif"]
    Path("copy.tif").write_bytes(bucket.get("maps/map.tif"))
    assert_array_equal(read("copy.tif")[0], POSTERIOR.argmax(-1) + 1)
    for data, label in (
        (bucket("maps/map.tif"), "labels.tif"),
        (bucket("maps"), "labels.tif"),
        ("scene.tif", bucket("y")),
    ):
        with pytest.raises(ValueError, match="is not a local file") as refused:
            jb.fit_files(data, label)
        assert not any(secret in str(refused.value) for secret in SECRETS)


@pytest.mark.slow
def test_reasons_are_maps_with_legends():
    model = MODEL.replace(features=["blue", "green", "red", "nir"], reject_cost=0.1)
    jb.score_files(model, edged(), "map.tif", reasons=2)
    expected = jb.score(model, CUBE[~EDGE].astype(np.float32), reasons=2)
    for name in "reasons", "reason_against", "action_reason_against":
        codes, facts = read(f"map_{name}.tif")
        assert not codes[EDGE].any()
        assert list(map(legend(facts).get, codes[~EDGE].ravel())) == [
            own and str(own) for own in getattr(expected, name).ravel()
        ]


def test_an_interrupt_while_gdal_closes_the_map_leaves_nothing(monkeypatch, request):
    # A shell's background job ignores it.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    before, close, seen = files(), geotiff._Files.close, []

    def interrupting(self, content):
        if not seen:
            seen.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
        return len(content)

    monkeypatch.setattr(
        geotiff._Files, "close", lambda self: monkeypatch.setattr(geotiff._File, "write", interrupting) or close(self)
    )
    with pytest.raises(KeyboardInterrupt):
        jb.score_files(MODEL, "scene.tif", "map.tif")
    assert files() == before


def test_a_scene_may_have_more_files_than_can_be_open(monkeypatch):
    monkeypatch.setattr("jbayes.data.raster.plans._WINDOW_BYTES", 1 << 24)
    names = [write(f"many/{at}.tif", CUBE[..., at % 4] + at) for at in range(60)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 30, limits[1]))
    try:
        means = jb.summarize_files(names, "labels.tif", "naive").moments.means
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_allclose(means, np.tile(MODEL.density.means, 15) + np.arange(60))


def test_without_rasterio_an_image_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    for name in "inputs", "image", "gdal":
        monkeypatch.delitem(sys.modules, f"jbayes.data.raster.{name}", raising=False)
    assert 'pip install "rasterio"' in cli("fit", "scene.tif", "--label", "labels.tif", "-o", "m", status=2).err
