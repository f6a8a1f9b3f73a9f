"""An image is validated on whole patches of labelled pixels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import jbayes as jb
from jbayes.data.batch import read_batch
from jbayes.data.patches import patches_of
from jbayes.data.schema import Schema
from tests.images import unrelated_fields


def patches(labels):
    y = np.ma.masked_equal(labels, 0)
    return patches_of(read_batch(np.ones((*y.shape, 1)), Schema(screened=True), y).located()).numbers


@pytest.mark.parametrize("shape", [(40, 53), (1, 300), (300, 1), (3, 20, 21)])
def test_patches_are_scipys_connected_components(shape):
    labels = np.random.default_rng(0).integers(0, 4, shape)
    touching = np.zeros((3,) * len(shape))
    touching[(1,) * (len(shape) - 2)] = 1
    expected = sum((own := ndimage.label(labels == code, touching)[0]) * 4 + code * (own > 0) for code in (1, 2, 3))
    found, expected = patches(labels), expected[labels > 0]
    assert len(set(zip(found, expected, strict=True))) == len(set(expected)) == found.max() + 1


def test_a_corner_joins_a_slanting_line_but_not_blocks():
    row, column = np.indices((40, 40))
    assert patches(1 * ((row // 4 + column // 4) % 2 == 0)).max() + 1 == 50
    assert patches(1 * np.isin(row - column // 3, [0, 10, 20])).max() + 1 == 3


def test_a_patch_that_is_most_of_its_class_is_cut_across_its_length():
    labels = np.zeros((30, 30), int)
    labels[:2, :20], labels[5:15, :3], labels[20:22, :2], labels[25:27, :3] = 1, 2, 3, 3
    found = np.zeros_like(labels)
    found[labels > 0] = patches(labels)
    assert_array_equal(found[:2, :20], [np.arange(20) // 4] * 2)
    assert_array_equal(found[5:15, :3].T, [5 + np.arange(10) // 2] * 3)
    assert np.bincount(found[labels == 3])[10:].tolist() == [4, 6]


def test_scattered_labels_are_validated_as_rows():
    cube, labels = unrelated_fields()
    kept = (np.indices(labels.shape) % 4 == 1).all(0)
    report = jb.cross_validate(cube, np.ma.masked_array(labels, ~kept), "lda")
    assert_array_equal(report.posterior[kept], jb.cross_validate(cube[kept], labels[kept], "lda").posterior)


@pytest.mark.parametrize("folds", [5, "loo", "bootstrap"])
def test_fields_that_tell_nothing_of_their_class_err_by_chance(folds):
    cube, labels = unrelated_fields()
    assert jb.cross_validate(cube[labels > 0], labels[labels > 0], "lda").error.high < 0.05
    error = jb.cross_validate(cube, np.ma.masked_equal(labels, 0), "lda", folds=folds).error
    assert error.low < 0.5 < error.high


def test_a_search_and_a_grid_are_judged_on_patches_too():
    cube, labels = unrelated_fields()
    y = np.ma.masked_equal(labels, 0)
    tuned = jb.tune(cube, y, "lda", grid={"shrinkage": [0.1]})
    for error in jb.cross_validate_selection(cube, y, 28), tuned.trials[0][1].error:
        assert error.low < 0.5 < error.high


def test_given_folds_are_kept():
    cube, labels = unrelated_fields()
    folds = np.indices(labels.shape).sum(0) % 2
    assert jb.cross_validate(cube, np.ma.masked_equal(labels, 0), "lda", folds=folds).error.value < 0.05


@pytest.mark.parametrize("share", [0.6, 0.2, 0.02])
def test_a_sample_keeps_its_patches_whole(share):
    row, column = np.indices((600, 600))
    field = row // 150 * 4 + column // 150
    y = np.ma.masked_array(field % 2, (row % 150 < 30) | (column % 150 < 30))
    batch = read_batch(np.ones((*y.shape, 1)), Schema(screened=True), y).located()
    kept = np.flatnonzero(np.random.default_rng(0).random(len(batch)) < share)
    found, fields = patches_of(batch.take(kept), np.bincount(batch.codes)).numbers, field[~y.mask][kept]
    assert len(set(zip(found, fields, strict=True))) == found.max() + 1
    assert np.sort(np.bincount(found))[-16:].sum() > 0.99 * len(kept)


def two_scenes(priors, separation, spread):
    """Each has 64 fields, whose spectra lie around their classes' by `spread`."""
    rng, (row, column) = np.random.default_rng(1), np.indices((128, 64))
    field, classes = row // 8 * 8 + column // 8, rng.choice(len(priors), 128, p=priors)
    spectra = rng.normal(rng.normal(0, separation, (len(priors), 10))[classes], spread)
    y = np.ma.masked_array(classes[field], (row % 8 < 2) | (column % 8 < 2))
    cube = rng.normal(spectra[field], np.sqrt(1.1 - spread**2))
    return (cube[:64], y[:64]), (cube[64:], y[64:])


def as_image_and_as_rows(cube, y):
    return jb.fit(cube, y), jb.fit(cube[~y.mask], y.compressed())


def test_the_default_fit_is_as_sure_as_new_fields_allow():
    known, (cube, y) = two_scenes([0.4, 0.3, 0.3], 0.6, 1)
    posteriors = [model.posterior(cube[~y.mask]) for model in as_image_and_as_rows(*known)]
    excess, excess_of_rows = (own.max(1).mean() - (own.argmax(1) == y.compressed()).mean() for own in posteriors)
    assert abs(excess) < 0.07
    assert excess_of_rows > 0.14


def test_softening_favours_neither_the_training_shares_nor_equal_priors():
    known, (cube, _) = two_scenes([0.6, 0.25, 0.15], 0.6, 1)
    model, of_rows = as_image_and_as_rows(*known)
    assert model.calibration.temperature > 1.5 * of_rows.calibration.temperature
    midway = np.sqrt(model.priors) / np.sqrt(model.priors).sum()
    assert_array_equal(*(own.replace(priors=midway).decide(cube.reshape(-1, 10)) for own in (model, of_rows)))


def test_one_patch_a_class_is_pointed_out():
    row, column = np.indices((30, 20))
    cube = np.random.default_rng(0).normal(row[..., None] // 10, 1, (30, 20, 2))
    with pytest.warns(jb.FitWarning, match="mainly in one patch"):
        jb.fit(cube, row // 10)
    assert not jb.fit(cube, np.ma.masked_array(row // 10, (column == 10) & (row < 20)), details=True)[1].lone_patches


def test_fields_that_tell_nothing_leave_the_priors():
    known, new = two_scenes([0.85, 0.15], 0, 1)
    model, of_rows = as_image_and_as_rows(*known)
    of_priors = -np.log(model.priors)[new[1].compressed()].mean()
    assert jb.evaluate(model, *new).log_loss.value < 1.1 * of_priors
    assert jb.evaluate(of_rows, *new).log_loss.value > 1.5 * of_priors


def test_independent_pixels_are_fitted_as_rows():
    known, new = two_scenes([0.4, 0.3, 0.3], 0.4, 0)
    assert_allclose(*(model.posterior(new[0][0]) for model in as_image_and_as_rows(*known)), atol=0.02)
