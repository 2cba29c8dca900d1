"""A setting takes effect, or is refused."""

import pytest

from pipeline.envs import TransformedEnv
from pipeline.transforms import CatFrames, Rename, UnaryTransform, from_config
from tests.toys import Counting


@pytest.mark.parametrize(
    ("make", "missing"),
    [
        (lambda: CatFrames(2, -1, padding_value=7), 'padding="constant"'),
        (lambda: Rename([], [], ["action"], ["move"], create_copy=True), "in_keys"),
        (lambda: UnaryTransform(fn=abs, inv_fn=abs), "in_keys_inv"),
    ],
)
def test_a_setting_that_would_do_nothing_names_what_it_needs(make, missing):
    with pytest.raises(ValueError, match=f"has no effect without {missing}"):
        TransformedEnv(Counting(), make()).reset()


def test_only_an_old_chain_file_may_hold_a_setting_that_does_nothing():
    entries = [{"type": "CatFrames", "N": 2, "dim": -1, "padding_value": 7}]
    old = from_config({"version": 2, "transforms": entries})
    assert TransformedEnv(Counting(), old).reset()["observation"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="padding_value has no effect"):
        from_config({"version": 3, "transforms": entries})
