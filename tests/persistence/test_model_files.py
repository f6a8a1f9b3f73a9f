import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jbayes as jb
from jbayes.persistence import saved
from tests.conftest import ROOT
from tests.oracles import KINDS, random_model


@pytest.mark.parametrize("classes", [("é", "b\n"), (2**63 + 1, -1), (False, True), (0.5, 1.0)])
@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(tmp_path, kind, classes):
    options = {"loss": [[0, np.inf], [1, -2], [3, 3]], "actions": [*classes, "ask"], "reject_cost": 0.1}
    model = random_model(kind, 2, classes=classes, features=list("abcd"), **options)
    jb.save(jax.tree.map(lambda leaf: np.array(leaf, order="F"), model), tmp_path / "model")
    loaded = jb.load(tmp_path / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    jax.tree.map(assert_array_equal, loaded, model)


def test_any_damage_is_found(tmp_path, fish):
    path = tmp_path / "model"
    jb.save(fish, path)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (b"", whole[:-1], whole[:40], whole + b"\0", *flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            jb.load(path)


def test_a_newer_file(tmp_path, fish, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved, "FORMAT_VERSION", 99)
        jb.save(fish, tmp_path / "model")
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        jb.load(tmp_path / "model")


def test_a_failed_save_keeps_the_old_file(tmp_path, fish, monkeypatch):
    jb.save(fish, tmp_path / "model")
    with pytest.raises(ValueError, match="variance must be positive"):
        jb.save(jax.tree.map(np.negative, fish), tmp_path / "model")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        jb.save(fish.replace(reject_cost=None), tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert jb.load(tmp_path / "model").actions == fish.actions


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reject_cost", "reject_cots", "key reject_cots is unknown"),
        ("= 0.2", '= "cheap"', "reject_cost is 'cheap'"),
        ('"gaussian"', '"normal"', "density.family is 'normal'"),
        ("cov =", "variance =", "takes 'means', 'cov'"),
        ("salmon = 0.4", "salmon = 0.5", "sum of priors is 1.1"),
        ("[density]", "[density", "line 15"),
    ],
)
def test_mistakes_in_toml(tmp_path, old, new, message):
    (tmp_path / "bad.toml").write_text((ROOT / "configs/fish.toml").read_text().replace(old, new))
    with pytest.raises(ValueError, match=rf"bad\.toml: .*{message}"):
        jb.load(tmp_path / "bad.toml")


def test_every_key_of_format_2_still_opens():
    model = jb.load(ROOT / "tests/models/2/calibrated.jbayes")
    assert (model.classes, model.features, model.codes) == (("good", "bad"), ("a", "b", "c"), (3, 7))
    assert model.missing_shares.tolist() == [0.1, 0, 0]
    assert model.profile.histograms.n == pytest.approx(600)
    # The densities are unit normals at 0 and 1, and "c" is ignored. The last row is an outlier.
    x = np.array([[0, 0, 99], [4, 3, np.nan], [-9, 0, 0]])
    log_odds = (x[:, :2].sum(1) - 1) / 2 - 0.5 + np.log(0.25 / 0.75)
    assert_allclose(model.posterior(x)[:, 1], 1 / (1 + np.exp(-log_odds)))
    assert_array_equal(model.loss_matrix, [[0, 2], [1, 0], [0.5, 0.5]])
    assert model.decide(x).tolist() == [0, 1, 2]


def test_a_loss_that_is_not_stored_is_zero_one():
    assert_array_equal(jb.load(ROOT / "tests/models/2/many_classes.jbayes").loss, 1 - np.eye(128))
