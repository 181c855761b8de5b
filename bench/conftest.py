"""Fair conditions for all contenders, and closing tables of ratios."""

import os

import pytest

for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # they hold NumPy back
    os.environ.pop(name, None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from hotloop.bench import command, reports  # noqa: E402

command.keep_freed_memory()
_ROWS = []


def pytest_addoption(parser):
    parser.addoption("--passes", action="store_true", help="time each pass of each convolution on its own")


@pytest.fixture
def table():
    return _ROWS


def pytest_terminal_summary(terminalreporter):
    if _ROWS:
        terminalreporter.section("best times; a ratio is the peer's time over ours")
        terminalreporter.write_line("\n".join([reports.HEAD, *map(reports.line, _ROWS), "", reports.summary(_ROWS)]))
