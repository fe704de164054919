import math

import pytest

from seqjax.training.control.length import Length
from seqjax.training.control.validation import ValidationPolicy, Verdict
from tests.support import make_task


def verdicts(settings, losses):
    """The verdict on each loss, and the factor of the learning rate after it."""
    task = make_task(settings | {"train.eval_every": 1})
    policy = ValidationPolicy(task, lambda _: {}, Length(100), earlier=[])
    return [
        (policy.assess(step, {"loss": loss}, can_be_best=True), policy.lr_factor)
        for step, loss in enumerate(losses, 1)
    ]


def test_adjust_halves_on_a_stall_and_goes_back_from_a_worse_loss():
    assert verdicts({"optimizer.schedule": "adjust"}, [5.1, 5.0, 4.999, 5.1, math.nan, 4.0]) == [
        (Verdict(best_score=5.1), 1),
        (Verdict(best_score=5.0), 1),
        (Verdict(best_score=4.999), 0.5),
        (Verdict(go_back=True), 0.25),
        (Verdict(go_back=True), 0.125),
        (Verdict(best_score=4.0), 0.125),
    ]


@pytest.mark.parametrize(
    ("settings", "factor"),
    [({"optimizer.schedule": "adjust", "optimizer.keep_halving": True}, 0.25), ({}, 1)],
)
def test_only_adjust_touches_the_learning_rate(settings, factor):
    assert verdicts(settings, [5.0, 5.0, 4.0])[-1] == (Verdict(best_score=4.0), factor)


def test_patience_counts_validations_since_the_best_and_a_tie_is_none():
    found = verdicts({"train.patience": 2}, [3.0, 4.0, 2.0, 2.0, 2.5])
    assert [verdict.stop for verdict, _ in found] == [False] * 4 + [True]
