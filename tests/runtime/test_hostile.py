"""Whatever an operation is given, it ends in the right answer or a clear error, and its inputs stay as they are."""

from support import run_python


def test_spoiled_arguments_under_a_memory_cap():
    code = """
        import resource
        import hostile
        from hotloop import kernels
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        found = list(hostile.faults(kernels.__all__))
        assert not found, "\\n".join(found)
    """
    assert len(run_python(code, env={"NUMBA_NUM_THREADS": 2}).stdout.splitlines()) > 10_000
