"""Launches that share only a bucket stop each other's beaten trials."""

import pytest

from tests.runner.resume.test_buckets import bucket, store  # noqa: F401 - fixtures
from tests.runner.test_beaten import NEVER, fail_at, point, race  # noqa: F401
from tests.runner.test_trial import ending, play, script  # noqa: F401

pytestmark = pytest.mark.full


def test_an_unfinished_winner_in_a_bucket_beats_a_trial_and_orders_the_next_study(race, bucket):  # noqa: F811
    points = [point(), point(hit=6, test_hit=NEVER)]
    flags = {"experiment_dir": bucket.url, "experiment_name": "mine/study_0"}
    race.on_step = fail_at(8)
    race(points, only=2, expect=1, **flags)
    race.on_step = fail_at(NEVER)
    race(points, only=1, **flags)
    assert ending(bucket.result(), 1) == ("beaten", 7)
    assert "has finished already" in race(points, only=1, **flags).err
    assert "resumes from step 7" in race(points, only=1, stop_beaten_trials=False, **flags).err
    race.order.clear()
    race(points, **flags | {"experiment_name": "mine/study_1"})
    assert race.order == [6, NEVER]
