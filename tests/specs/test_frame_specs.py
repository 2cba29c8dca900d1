import pytest
import torch

from pipeline.specs import Binary, Bounded, Categorical, FrameSpecs, OneHot, Unbounded

SPECS = FrameSpecs({"x": Unbounded(3), ("arm", "angle"): Unbounded(1)}, {"action": Categorical(2)})


def test_edits_return_new_specs_and_leave_the_old():
    edited = SPECS.with_entry(("y",), Unbounded(2)).without("x").with_action("go", Binary(1))
    assert (edited.observation_keys, edited.action_keys) == (
        [("arm", "angle"), "y"],
        ("action", "go"),
    )
    assert (SPECS.observation_keys, SPECS.action_keys) == (["x", ("arm", "angle")], ("action",))


def test_a_branch_stands_for_its_leaves():
    assert SPECS.leaves("arm") == [("arm", "angle")]


def test_the_reward_spec_allows_the_zero_of_a_first_frame():
    assert SPECS.with_entry("reward", Bounded(1, 2, 1))["reward"] == Bounded(0, 2, 1)


@pytest.mark.parametrize(
    ("action", "observed"),
    [
        (Bounded(1, 2, 1), Unbounded(1)),
        (Bounded(1, 2, 1, dtype=torch.int64), Bounded(0, 2, 1, dtype=torch.int64)),
        (OneHot(2), Binary(2, dtype=torch.bool)),
        (Categorical(2), Categorical(2)),
    ],
)
def test_an_observed_action_may_be_zero(action, observed):
    assert SPECS.with_action("action", action).observed("action") == observed


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda: SPECS["y"], KeyError, "no key 'y'. The keys are \\['x'"),
        (lambda: SPECS.without("y"), KeyError, "no key 'y'"),
        (lambda: SPECS.without("done"), ValueError, "cannot be removed"),
        (lambda: SPECS.with_entry("action", Unbounded()), ValueError, "is an action"),
        (lambda: SPECS.with_entry("reward", Unbounded(2)), ValueError, "must keep shape"),
        (lambda: SPECS.with_entry("arm", Unbounded()), ValueError, "clashes"),
        (lambda: SPECS.with_entry(("x", "y"), Unbounded()), ValueError, "clashes"),
        (lambda: SPECS.with_entry(("next", "y"), Unbounded()), ValueError, "reserved"),
        (lambda: SPECS.with_entry("y", torch.ones(1)), TypeError, "spec of one tensor"),
        (lambda: SPECS.with_entry("", Unbounded()), TypeError, "non-empty string"),
        (lambda: SPECS.with_action("x", Unbounded()), ValueError, "clashes"),
        (lambda: FrameSpecs({"reward": Unbounded()}, {}), ValueError, "reserved"),
    ],
)
def test_an_edit_that_would_spoil_a_transition_is_refused(edit, error, message):
    with pytest.raises(error, match=message):
        edit()
