"""Images in every form give what their pixels give as a table."""

import socket
from pathlib import Path

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp

import jbayes as jb
from jbayes.data.raster.grid import Grid, Tiling
from jbayes.data.raster.image import Image
from tests.images import CODES, CUBE, LABELS, MODEL, PLACE, X, Y, read, small_windows, virtual, write  # noqa: F401

pytestmark = pytest.mark.usefixtures("small_windows")

MAP = CODES[MODEL.decide(CUBE)]
CLOUD = np.zeros(LABELS.shape, bool)
CLOUD[30:66, :45] = True
CLEAR = np.where(CLOUD, 0, 255).astype(np.uint8)
RGBA = (ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha)


def clouded(fill, dtype=np.uint16):
    return np.where(CLOUD[..., None], np.array(fill, dtype), CUBE.astype(dtype))


def bands(names, cube=CUBE, **profile):
    return [write(name, cube[..., at], **profile) for at, name in enumerate(names)]


def class_map(model, data, **options):
    jb.score_files(model, data, "map.tif", overwrite=True, **options)
    return read("map.tif")[0]


FORMS = {
    "strips": lambda: write("a.tif", CUBE, blockysize=3),
    "bands apart, compressed": lambda: write("a.TIFF", CUBE, interleave="band", compress="lzw", predictor=2),
    "one strip": lambda: write("a.tif", CUBE, blockysize=70, compress="deflate"),
    "large tiles": lambda: write("a.tif", CUBE.astype(np.int16), tiled=True, blockxsize=64, blockysize=64),
    "big-endian int32": lambda: write("a.tif", CUBE.astype(np.int32), endianness="big"),
    "float32": lambda: write("a.tif", CUBE.astype(np.float32)),
    "scaled": lambda: write("a.tif", 2 * CUBE + 100, attributes={"scales": [0.5] * 4, "offsets": [-50] * 4}),
    "ENVI by lines": lambda: write("a", CUBE, driver="ENVI", interleave="bil"),
    "ENVI by its header": lambda: write("a.img", CUBE, driver="ENVI", interleave="bip") and "a.hdr",
    "ENVI by bands": lambda: write("a.bsq", CUBE, driver="ENVI"),
    "ESRI": lambda: write("a.bil", CUBE, driver="EHdr"),
    "Imagine": lambda: write("a.img", CUBE, driver="HFA"),
    "SAGA": lambda: bands([f"{at}x.sdat" for at in range(4)], driver="SAGA"),
    "JPEG 2000": lambda: write("a.jp2", CUBE, driver="JP2OpenJPEG", reversible=True, quality=100),
    "a folder of PNG": lambda: bands([f"scene/b{at}.png" for at in (1, 2, 9, 10)], driver="PNG") and "scene",
    "VRT": lambda: virtual("a.vrt", bands(["p.tif", "q.tif", "r.tif", "s.tif"])),
    "a name with marks": lambda: Path("scene.tif").rename("zip:é #1!.tif"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_model_and_map(form):
    model = jb.fit_files(data := form(), "labels.tif", "qda")
    assert model.classes == (2, 5, 9)
    assert_allclose(model.density.means, MODEL.density.means, 1e-12)
    assert_allclose(model.density.cov, MODEL.density.cov, 1e-9)
    assert_array_equal(class_map(model, data), MAP)


EMPTY = {
    "no-data value": lambda: (write("a.tif", clouded(0), nodata=0), {}),
    "greatest value": lambda: (write("a.tif", clouded(65535), nodata=65535), {}),
    "least float": lambda: (write("a.tif", clouded(-3.4028235e38, np.float32), nodata=-3.4028234663852886e38), {}),
    "NaN": lambda: (write("a.tif", clouded(np.nan, np.float64)), {}),
    "mask": lambda: (write("a.tif", CUBE, mask=CLEAR), {}),
    "alpha": lambda: (
        write(
            "a.tif",
            np.dstack([CUBE, CLEAR]),
            attributes={"colorinterp": [ColorInterp.gray] + [ColorInterp.undefined] * 3 + [RGBA[3]]},
        ),
        {},
    ),
    "ENVI": lambda: (write("a.bsq", clouded(-9999, np.int16), driver="ENVI", nodata=-9999), {}),
    "undeclared": lambda: (write("a.tif", clouded(5)), {"missing": ["5"]}),
}


@pytest.mark.parametrize("form", EMPTY.values(), ids=EMPTY)
def test_a_pixel_with_no_data_is_left_out_and_gets_no_class(form):
    (data, options), kept = form(), (LABELS > 0) & ~CLOUD
    report = jb.score_files(MODEL, data, "map.tif", **options)
    assert_array_equal(read("map.tif")[0], MAP * ~CLOUD)
    assert (report.n, report.n_blank, report.n_incomplete) == ((~CLOUD).sum(), CLOUD.sum(), 0)
    model, expected = jb.fit_files(data, "labels.tif", "naive", **options), jb.fit(CUBE[kept], LABELS[kept], "naive")
    assert_allclose(model.priors, expected.priors)
    assert_allclose(model.density.means, expected.density.means)


def test_a_band_that_some_pixels_lack_is_integrated_out_and_one_that_all_lack_is_refused():
    cube = CUBE.copy()
    cube[CLOUD, 1] = 0
    model = jb.fit_files("scene.tif", "labels.tif", "qda")
    report = jb.score_files(model, write("a.tif", cube, nodata=0), "map.tif")
    assert_array_equal(read("map.tif")[0], CODES[MODEL.decide(cube, observed=cube > 0)])
    assert report.missing == {"band_2_of_4": CLOUD.sum()}
    cube[..., 1] = 0
    with pytest.raises(ValueError, match="'band_2_of_4' is missing"):
        jb.score_files(model, write("a.tif", cube, nodata=0), "lost.tif")
    assert not Path("lost.tif").exists()


def test_near_infrared_that_gdal_has_marked_as_alpha_is_a_band():
    cube = ((CUBE - 500) // 4).astype(np.uint8)
    with rasterio.open(write("a.tif", cube)) as dataset:
        assert dataset.colorinterp == RGBA
    assert_allclose(jb.fit_files("a.tif", "labels.tif", "lda").density.means[0], cube[LABELS == 2].mean(0))


def test_bands_are_matched_by_their_names():
    names = ["blue", "green", "red", "nir"]
    model = jb.fit_files(write("a.tif", CUBE, attributes={"descriptions": names}), "labels.tif", "qda")
    assert model.features == tuple(names)
    assert jb.summarize_files(["a.tif", write("dem.tif", CUBE[..., 0])], "labels.tif").features == (*names, "dem")
    turned = write(
        "b.tif", np.dstack([CUBE[..., ::-1], CUBE[..., 0]]), attributes={"descriptions": [*names[::-1], "qa"]}
    )
    for data in turned, "scene.tif":
        assert_array_equal(class_map(model, data), MAP)
    with pytest.raises(ValueError, match=r"c\.tif has no band 'nir', which the model needs"):
        class_map(model, write("c.tif", CUBE, attributes={"descriptions": [*names[:3], "swir"]}))


def test_a_band_with_no_name_leaves_the_others_theirs():
    model, turned = MODEL.replace(features=["blue", "green", "red", "nir"]), CUBE[..., [2, 1, 0, 3]]
    for last in None, "red":
        with pytest.raises(ValueError, match="'nir', which the model needs"):
            class_map(model, write("a.tif", turned, attributes={"descriptions": ["red", "green", "blue", last]}))
    partly = write("b.tif", CUBE, attributes={"descriptions": [None, "green", "red", "nir"]})
    model = jb.fit_files(partly, "labels.tif", "qda")
    assert model.features == ("band_1_of_4", "green", "red", "nir")
    for order, names in ([0, 3, 2, 1], [None, "nir", "red", "green"]), ([0, 1, 2, 3], [None] * 4):
        assert_array_equal(class_map(model, write("c.tif", CUBE[..., order], attributes={"descriptions": names})), MAP)
    with pytest.raises(ValueError, match="has no band 'nir'"):
        class_map(model, write("d.tif", CUBE, attributes={"descriptions": ["blue", "green", "red", "swir"]}))


def test_the_order_of_bands_that_were_cut_out_is_not_guessed():
    model = jb.fit_files("scene.tif", "labels.tif", "qda", features=[3, 1])
    with pytest.raises(ValueError, match=r"the bands 3, 1 of 4, and the order of those in a\.tif is unknown"):
        class_map(model, write("a.tif", CUBE[..., [0, 2]]))


@pytest.mark.parametrize(
    ("stored", "nodata", "dtype"),
    [
        (np.finfo("f4").min, -3.40282e38, "f4"),
        (np.finfo("f4").min, -3.4e38, "f8"),
        (np.finfo("f4").max, 3.402823e38, "f4"),
        (np.finfo("f8").min, -1.79769e308, "f8"),
        (np.float32(-9999.9), -9999.9, "f8"),
    ],
)
def test_a_no_data_value_may_be_rounded(stored, nodata, dtype):
    cube, expected = CUBE.astype(dtype), MAP.copy()
    cube[40:50], expected[40:50] = stored, 0
    assert_array_equal(class_map(MODEL, write("a.tif", cube, nodata=nodata)), expected)


def test_a_stack_is_placed_by_the_image_that_says_most_and_control_points_must_agree():
    class_map(MODEL, [write("a.tif", CUBE[..., :2], crs=None), write("b.tif", CUBE[..., 2:])])
    assert read("map.tif")[1]["crs"] == PLACE["crs"]

    def pinned(name, pixels, east):
        points = [GroundControlPoint(*each) for each in [(0, 0, east, 50), (0, 91, east + 1, 50), (70, 0, east, 49)]]
        return write(name, pixels, gcps=points, crs="EPSG:4326", transform=None)

    assert jb.fit_files(pinned("c.tif", CUBE, 10), pinned("y.tif", LABELS, 10), "lda").classes == (2, 5, 9)
    with pytest.raises(ValueError, match=r"the grids differ: y\.tif has control points of its own"):
        jb.fit_files("c.tif", pinned("y.tif", LABELS, 11), "lda")


def test_the_files_of_a_scene_are_matched_by_what_differs_in_their_names():
    bands([f"june/T16_0601_{name}_10m.tif" for name in ("B02", "B03", "B04", "B08")])
    Path("june/MTL.txt").write_text("GROUP = METADATA")
    model = jb.fit_files("june", write("june/labels.tif", LABELS), "qda")
    assert model.features == ("B02", "B03", "B04", "B08")
    july = bands([f"july/T16_0701_{name}_10m.tif" for name in model.features])
    assert_array_equal(class_map(model, [*july[::-1], write("july/clouds.tif", LABELS)]), MAP)
    with pytest.raises(ValueError, match="has no band 'B08'"):
        class_map(model, [*july[:3], write("july/T16_0701_B8A_10m.tif", LABELS)])


def test_bands_are_chosen_by_number_from_one():
    for options in {"features": ["2-3", 4]}, {"ignore": ["band_1"]}:
        model = jb.fit_files("scene.tif", "labels.tif", "qda", **options)
        assert model.features == ("band_2_of_4", "band_3_of_4", "band_4_of_4")
    assert_array_equal(class_map(model, "scene.tif"), CODES[MODEL.subset([1, 2, 3]).decide(CUBE[..., 1:])])
    stacked = jb.fit_files(write("a.tif", np.dstack([LABELS, CUBE])), 1, "qda")
    assert_array_equal(class_map(stacked, "scene.tif"), MAP)


def test_the_bad_bands_of_an_envi_header_are_left_out():
    write("a.dat", CUBE, driver="ENVI")
    Path("a.dat.aux.xml").unlink(missing_ok=True)
    Path("a.hdr").write_text(Path("a.hdr").read_text() + "bbl = {1, 0,\n 1.0, 1}\n")
    with pytest.warns(jb.FitWarning, match="left out band 'band_2_of_4'"):
        assert_allclose(jb.fit_files("a.dat", "labels.tif", "lda").density.means, MODEL.density.means[:, [0, 2, 3]])


def test_weights_categories_and_a_policy_come_from_other_images():
    zones, kept = (np.indices(LABELS.shape)[1] // 31 + 1).astype(np.uint8), LABELS > 0
    write("zones.tif", zones)
    model = jb.fit_files(["scene.tif", "zones.tif"], "labels.tif", "naive", categorical=["zones"])
    expected = jb.fit(np.c_[X, zones[kept]], Y, "naive", categorical=[4])
    assert_array_equal(class_map(model, ["scene.tif", "zones.tif"]), jb.score(expected, np.dstack([CUBE, zones])).label)
    weighted = jb.fit_files("scene.tif", "labels.tif", "lda", weights="zones.tif")
    assert_allclose(weighted.density.means, jb.fit(X, Y, "lda", weights=zones[kept]).density.means)
    priors = np.eye(3) * 0.97 + 0.01
    policy = {"priors": {"column": "zones.tif", "values": dict(zip((1, 2, 3), priors.tolist(), strict=True))}}
    assert_array_equal(
        class_map(MODEL, "scene.tif", policy=policy), CODES[MODEL.decide(CUBE, priors=priors[zones - 1])]
    )


def test_what_label_zero_means():
    def classes(labels, relabel=None, **profile):
        return jb.fit_files("scene.tif", write("y.tif", labels, **profile), "lda", relabel=relabel).classes

    from_zero, binary = np.where(LABELS, LABELS - 2, 255).astype(np.uint8), (LABELS == 5).astype(np.uint8)
    assert classes(LABELS.astype(np.float32)) == classes(LABELS, nodata=0) == (2, 5, 9)
    model = jb.fit_files("scene.tif", write("z.tif", from_zero, nodata=255), "qda", relabel={0: 0})
    assert model.classes == (0, 3, 7)
    assert_array_equal(jb.evaluate_files(model, "scene.tif", "z.tif").counts, jb.evaluate(MODEL, X, Y).counts)
    assert classes(from_zero, {0: None}, nodata=255) == (3, 7)
    assert classes(LABELS, {5: ""}) == (2, 9)
    assert classes(binary, {"0": "0"}) == (0, 1)
    assert classes(LABELS, {2: "corn", 5: "soy", 9: "corn"}) == ("corn", "soy")
    with pytest.raises(ValueError, match="only 0 and one other code"):
        classes(binary)
    # Clipping an image whose unlabelled pixels are 0 gives it a second mark.
    for labels, nodata in (LABELS, 255), (from_zero, 255), (np.where(CLOUD, np.nan, LABELS), None):
        with pytest.raises(ValueError, match="holds 0, and has another mark for no data"):
            classes(labels, nodata=nodata)
    with pytest.raises(ValueError, match="the model has the class 0"):
        jb.evaluate_files(model, "scene.tif", "labels.tif")


def moved(**changes):
    a, b, c, d, e, f = PLACE["transform"][:6]
    return rasterio.Affine(*({"a": a, "b": b, "c": c, "d": d, "e": e, "f": f} | changes).values())


def infinite():
    cube, (row, column) = CUBE.astype(np.float32), np.argwhere(LABELS)[-1]
    cube[row, column, 2] = np.inf
    return write("a.tif", cube)


BAD = {
    "has 69 rows and 91 columns": lambda: ("scene.tif", write("y.tif", LABELS[1:])),
    "y.tif starts at (500010, 4480000), and scene.tif at (500000, 4480000)": lambda: (
        "scene.tif",
        write("y.tif", LABELS, transform=moved(c=500_010)),
    ),
    "has pixels of 30 by -20": lambda: ("scene.tif", write("y.tif", LABELS, transform=moved(a=30))),
    "is in EPSG:32617, and scene.tif in EPSG:32616": lambda: ("scene.tif", write("y.tif", LABELS, crs="EPSG:32617")),
    "stacked as bands": lambda: (["scene.tif", write("b.tif", CUBE[::2, ::2])], "labels.tif"),
    "has 4 bands, but must have one": lambda: ("labels.tif", "scene.tif"),
    "class codes are whole numbers": lambda: ("scene.tif", write("y.tif", LABELS / 2)),
    "there are no rows to fit": lambda: ("scene.tif", write("y.tif", 0 * LABELS)),
    "neither an image file nor one band": lambda: ("scene.tif", "fields.shp"),
    "y.tif: there is no such file": lambda: ("scene.tif", "y.tif"),
    "cannot hold the features and also": lambda: ("labels.tif", "labels.tif"),
    "files of one kind": lambda: (["scene.tif", "rows.csv"], "labels.tif"),
    "complex numbers": lambda: (write("a.tif", CUBE.astype(np.complex64)), "labels.tif"),
    "b.tif: it cannot be read": lambda: (Path(virtual("b.tif", ["scene.tif"])), "labels.tif"),
    "gone.tif: there is no such file": lambda: (virtual("a.vrt", ["gone.tif"]), "labels.tif"),
    "made of itself": lambda: (virtual("a.vrt", ["a.vrt"]), "labels.tif"),
    "'band_3_of_4' is infinite in row 69, column": lambda: (infinite(), "labels.tif"),
}


@pytest.mark.parametrize(("message", "files"), BAD.items(), ids=BAD)
def test_bad_images_get_a_short_message_that_names_the_cause(message, files):
    with pytest.raises(ValueError, match=r"^.{1,250}$") as refused:
        jb.fit_files(*files(), "lda")
    assert message in str(refused.value)


CUT = {
    "a.tif": [
        {},
        {"interleave": "band"},
        {"blockysize": 70},
        {"tiled": True, "blockxsize": 16, "blockysize": 16},
        {"compress": "lzw"},
    ],
    "a.bsq": [{"driver": "ENVI"}],
    "a.bil": [{"driver": "EHdr"}],
    "a.jp2": [{"driver": "JP2OpenJPEG"}],
    "a.sdat": [{"driver": "SAGA"}],
    "a.img": [{"driver": "HFA"}],
    "a.png": [{"driver": "PNG"}],
    "a.jpg": [{"driver": "JPEG"}],
}


@pytest.mark.parametrize(
    ("name", "profile"), [(name, own) for name, profiles in CUT.items() for own in profiles], ids=str
)
def test_a_file_that_is_cut_short_is_refused(name, profile):
    count = 1 if name == "a.sdat" else 3
    path = Path(write(name, (CUBE[..., :count] // 8).astype(np.uint8), **profile))
    path.write_bytes((whole := path.read_bytes())[: len(whole) * 3 // 4])
    with pytest.raises(ValueError, match=f"{name}: it (cannot be read|is cut short)"):
        class_map(MODEL.subset(range(count)), name)
    assert not Path("map.tif").exists()


def test_a_grid_may_be_rounded_or_have_no_coordinates():
    for labels in (
        write("y.tif", LABELS, transform=moved(c=500_000.01)),
        write("y.png", LABELS, driver="PNG", crs=None, transform=None),
    ):
        assert jb.evaluate_files(MODEL, "scene.tif", labels, probabilities=False).n == len(Y)


def test_an_image_with_other_bands_than_the_model_is_refused():
    model = jb.fit_files("scene.tif", "labels.tif", "qda")
    with pytest.raises(ValueError, match=r"a.tif has 3 band\(s\), and the model was fitted to an image of 4"):
        class_map(model, write("a.tif", CUBE[..., :3]))
    with pytest.raises(ValueError, match=r"has 5 band\(s\)"):
        class_map(model, write("a.tif", np.dstack([LABELS, CUBE])))
    assert_array_equal(class_map(model, "a.tif", ignore=[1]), MAP)


def test_no_address_reaches_gdal():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.tif?token=secret"
        for data, label in [
            (address, "labels.tif"),
            ("scene.tif", f"/vsicurl/{address}"),
            (virtual("a.vrt", [f"/vsicurl/{address}"]), "labels.tif"),
        ]:
            with pytest.raises(ValueError, match=r"not (a )?local file") as refused:
                jb.fit_files(data, label, "lda")
            assert "secret" not in str(refused.value)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_tiff_of_one_strip_is_decoded_once():
    tall = np.resize(LABELS, (2100, 8))
    assert Image(Path(write("a.tif", tall, compress="lzw", blockysize=2100))).block == tall.shape
    assert Image(Path(write("b.tif", tall, compress="lzw", blockysize=1))).block == (1, 8)


def test_windows_cover_an_image_once_and_fill_whole_blocks_of_the_output():
    rng = np.random.default_rng(0)
    for _ in range(200):
        height, width, most = rng.integers(1, 300), rng.integers(1, 300), int(10 ** rng.uniform(1, 5))
        block = rng.choice([1, 7, 16, 48, 64, 100, height]), rng.choice([16, 48, 64, 100, width, width])
        tiling, seen = Tiling.of(Grid(height, width), block, most), np.zeros((height, width), int)
        down, across = tiling.output_block
        assert across is None or down % 16 == across % 16 == 0
        for rows, columns in (window for region in range(tiling.n_regions) for window in tiling.windows(region)):
            seen[rows, columns] += 1
            assert rows.start % down == columns.start % (across or width) == 0
            assert seen[rows, columns].size <= max(
                2 * most, 2 * width, (block[0] + 15) * (block[1] + 15) * bool(across)
            )
        assert (seen == 1).all()
