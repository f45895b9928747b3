import collections
import gc
import os
import random
import shutil
import tempfile

import jax
import pytest

_CACHE = "JTRANSFORMS_TEST_CACHE"


def pytest_addoption(parser):
    parser.addoption("--device", help="the JAX backend to test on, such as cpu or gpu")
    parser.addoption("--all", action="store_true", help="run every case of the long sweeps")


def _share_compilations(config):
    """Most of the time goes into compiling the same small kernels in each module and each worker."""
    if not hasattr(config, "workerinput"):
        os.environ[_CACHE] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(os.environ[_CACHE]))
    jax.config.update("jax_compilation_cache_dir", os.environ[_CACHE])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_configure(config):
    # By default, the first process to use a GPU takes three quarters of its memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _share_compilations(config)
    gc.set_threshold(20_000)  # tracing makes many objects, and PyTorch's make each collection slow
    if device := config.getoption("--device"):
        jax.config.update("jax_platforms", {"gpu": "cuda,cpu"}.get(device, device))
        try:
            jax.devices(device)
        except (RuntimeError, AssertionError) as error:
            raise pytest.UsageError(f"--device {device}: JAX cannot use it: {error}") from None


def pytest_collection_modifyitems(config, items):
    """Keep a third of each long sweep's cases, unless all are asked for, or some by name."""
    if config.getoption("--all") or config.getoption("-k") or any("::" in x for x in config.args):
        return
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            sweeps[item.function].append(item)
    # Not each third, which could miss one value of a parameter altogether.
    left = {
        x for cases in sweeps.values() for x in random.Random(0).sample(cases, 2 * len(cases) // 3)
    }
    config.hook.pytest_deselected(items=list(left))
    items[:] = [item for item in items if item not in left]


def pytest_collection_finish():
    gc.freeze()


def pytest_report_header():
    devices = jax.devices()
    return (
        f"jax {jax.__version__} on {devices[0].platform}: {len(devices)} x {devices[0].device_kind}"
    )


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_kernels():
    """Each kernel holds memory maps, of which a process has only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(params=[False, True], ids=["32-bit", "64-bit"])
def both_widths(request):
    """Run a test in each of JAX's modes."""
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture
def torch():
    """PyTorch, as the oracle."""
    import support

    return support.require("torch")
