"""Fair conditions for all contenders, and a closing table of ratios."""

import contextlib
import ctypes
import os

import pytest

for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":  # they hold NumPy back
    os.environ.pop(name, None)
with contextlib.suppress(AttributeError):  # glibc keeps freed memory, so that page faults decide nothing
    ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD

_BEST: dict[str, dict[str, float]] = {}
_RATES: dict[str, str] = {}


def pytest_addoption(parser):
    parser.addoption("--passes", action="store_true", help="time each pass of each convolution on its own")


@pytest.fixture
def record(benchmark):
    """A function that enters the finished benchmark in the closing table."""

    import limits  # not before the environment is set

    def enter(case, contender, race):
        if benchmark.stats is not None:  # None under --benchmark-disable
            seconds = _BEST.setdefault(case, {})[contender] = benchmark.stats.stats.min
            rate, unit = (race.flops, "GFLOP/s") if race.flops else (race.moved, "GB/s")
            benchmark.extra_info[unit] = rate / seconds / 1e9
            if contender == "hotloop" and rate:
                limit = limits.flops(race.dtype) if race.flops else limits.bandwidth()
                benchmark.extra_info["share of the limit"] = rate / seconds / limit
                _RATES[case] = f"{rate / seconds / 1e9:.0f} {unit} | {rate / seconds / limit:.0%}"

    return enter


def pytest_terminal_summary(terminalreporter):
    rows = [
        "| Case | hotloop, ms | Rate | Of limit | Fastest peer | Peer, ms | Ratio |",
        "|---|--:|--:|--:|---|--:|--:|",
    ]
    for case, times in _BEST.items():
        if "hotloop" in times and len(times) > 1:
            ours, peer = times.pop("hotloop"), min(times, key=times.get)
            cells = case, f"{ours * 1e3:.3g}", _RATES.get(case, "|"), peer, f"{times[peer] * 1e3:.3g}"
            rows.append(f"| {' | '.join(cells)} | {times[peer] / ours:.2f}x |")
    if len(rows) > 2:
        terminalreporter.section("best times; a ratio is the peer's time over ours")
        terminalreporter.write_line("\n".join(rows))
        import limits

        terminalreporter.write_line(
            f"Limits: {limits.flops('float32') / 1e9:.0f} GFLOP/s in float32, {limits.bandwidth() / 1e9:.0f} GB/s"
        )
