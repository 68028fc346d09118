import pytest

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps one device and precision for the whole process."""
    from .programs import forget_accelerates_state

    yield
    forget_accelerates_state()
