"""The examples in docstrings run with the slow tests, each in an empty folder."""

import pytest


def pytest_itemcollected(item: pytest.Item) -> None:
    if isinstance(item, pytest.DoctestItem):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def folder_for_example(request: pytest.FixtureRequest) -> None:
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
