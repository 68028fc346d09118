"""`pytest -p tests.missing_packages` skips each file or test that needs a package which this machine lacks."""

import pytest

OURS = ("safetrain", "safetrain_recipes", "tests", "benchmarks")


def skip_if_a_package_is_missing(error, where):
    if isinstance(error, ModuleNotFoundError) and error.name and error.name.split(".")[0] not in OURS:
        pytest.skip(f"{where} needs {error.name}")


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            skip_if_a_package_is_missing(error.__cause__, self.nodeid)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ModuleNotFoundError as error:
        skip_if_a_package_is_missing(error, item.nodeid)
        raise
