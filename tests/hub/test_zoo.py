"""The zoo's KerasHub bases, through every entry point."""

import pytest

from tests.entry_points.test_zoo import ENTRY_POINTS, check
from tests.models.zoo import ZOO

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", [name for name in ZOO if "keras_hub" in name])
def test_it_gives_the_answer_of_the_base(name, entry_point, tmp_path):
    check(name, entry_point, tmp_path)
