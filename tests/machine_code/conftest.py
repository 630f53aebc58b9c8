import pytest


@pytest.fixture(scope="session", params=["sm_80", "sm_90"])
def architecture(request):
    return request.param
