import pytest

from tests.support.stub_master import StubMaster


@pytest.fixture
def master(tmp_path):
    with StubMaster(tmp_path) as stub:
        yield stub
