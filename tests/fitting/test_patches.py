"""An image is validated on whole patches of labelled pixels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

import jbayes as jb
from jbayes.data.batch import read_batch
from jbayes.data.schema import Schema
from jbayes.fitting.patches import patches_of
from tests.images import unrelated_fields


def patches(labels):
    y = np.ma.masked_equal(labels, 0)
    return patches_of(read_batch(np.ones((*y.shape, 1)), Schema(screened=True), y).located())


@pytest.mark.parametrize("shape", [(40, 53), (1, 300), (300, 1), (3, 20, 21)])
def test_patches_are_scipys_connected_components(shape):
    labels = np.random.default_rng(0).integers(0, 4, shape)
    touching = np.zeros((3,) * len(shape))
    touching[(1,) * (len(shape) - 2)] = 1
    expected = sum((own := ndimage.label(labels == code, touching)[0]) * 4 + code * (own > 0) for code in (1, 2, 3))
    found, expected = patches(labels), expected[labels > 0]
    assert len(set(zip(found, expected, strict=True))) == len(set(expected)) == found.max() + 1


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
