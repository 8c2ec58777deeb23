import pytest


@pytest.fixture(autouse=True)
def only_verdicts(request):
    """These tests ask what passes and what fails. One that reads a failure's cause is marked."""
    if not request.node.get_closest_marker("diagnosed"):
        request.getfixturevalue("undiagnosed")
