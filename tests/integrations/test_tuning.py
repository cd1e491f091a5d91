"""Each parameter-efficient method that the installed trainer ships, on packed rows against each sample alone."""

import pytest

from . import jobs
from .jobs import TUNING
from .test_jobs import assert_same_steps

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", TUNING)
def test_a_tuning_method(name, tmp_path):
    assert_same_steps(jobs.run(TUNING[name], tmp_path), jobs.expected(TUNING[name]))
