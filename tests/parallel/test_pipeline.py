"""A pipeline beside data parallelism trains as one plain process does."""

from pipelines import Job
from twin import at_every_stage


def _trains(zero):
    job = Job(2, zero)
    job.assert_trains_alike()
    job.assert_ties_are_equal()


def test_two_stages_beside_data_parallelism_match_the_twin():
    at_every_stage(_trains, world_size=4)
