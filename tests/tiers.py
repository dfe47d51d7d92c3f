"""A pytest plugin that decides which tests are `slow`, and so are left out of `make quick`.

Mark a single test with `@pytest.mark.slow`. A test that starts a process without that mark fails.
"""

import gc
import os
import subprocess

import pytest

SLOW_FIXTURES = {"perwatt", "standins"}  # These start processes.
SLOW_MARKERS = {"engines", "containers", "cluster", "gpu"}
# Folders and modules under tests/ in which most tests start processes, run whole studies, wait on servers or
# try very many cases.
SLOW_PATHS = (
    "cli/",
    "client/test_driver.py",
    "deploy/test_changed_file.py",
    "deploy/test_contract.py",
    "deploy/test_file_secrets.py",
    "deploy/test_gpu_script.py",
    "deploy/test_paced_files.py",
    "deploy/test_scripts.py",
    "deploy/test_serve_script.py",
    "deploy/test_simulated_files.py",
    "deploy/test_writing_files.py",
    "doctor/parsers/test_other_tools.py",
    "doctor/test_after_run.py",
    "doctor/test_live.py",
    "doctor/test_pacing.py",
    "engines/test_process.py",
    "feed/test_command.py",
    "feed/test_concurrency.py",
    "feed/test_job.py",
    "formats/",
    "gpu/test_command.py",
    "gpu/test_control.py",
    "measure/",
    "pace/test_file.py",
    "report/test_folder_and_page.py",
    "rigs/",
    "router/test_command.py",
    "router/test_proxy.py",
    "router/test_reload.py",
    "sim/test_acceptance.py",
    "sim/test_effects.py",
    "sim/test_pacing.py",
    "study/test_stored.py",
    "study/test_traffic.py",
    "test_api.py",
    "test_docs.py",
    "test_import_circles.py",
    "tune/test_broken_text.py",
    "tune/test_day.py",
    "tune/test_fidelity.py",
    "tune/test_guide.py",
    "tune/test_pacing.py",
    "tune/test_tuner.py",
    "tune/test_what_a_win_hides.py",
    "watch/test_command.py",
    "watch/test_drift.py",
    "workload/test_metrics_traffic.py",
)


def pytest_ignore_collect(collection_path, config):
    """Importing the slow modules would take a good part of the quick run."""
    if config.getoption("markexpr") == "not slow" and collection_path.suffix == ".py":
        return collection_path.as_posix().rpartition("/tests/")[2].startswith(SLOW_PATHS) or None
    return None


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(items):
    for item in items:
        if (
            item.nodeid.removeprefix("tests/").startswith(SLOW_PATHS)
            or SLOW_FIXTURES.intersection(item.fixturenames)
            or any(map(item.get_closest_marker, SLOW_MARKERS))
        ):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def quick_tests_start_no_process(request, monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("This test starts a process, so it needs @pytest.mark.slow.")

    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
        monkeypatch.setattr(os, "fork", refuse)


def pytest_collection_finish():
    """The collected tests live until the end, so the garbage collector need not walk them again and again."""
    gc.freeze()
