"""Other packages' exceptions as one short line."""

import textwrap


def brief(error: BaseException) -> str:
    """The class of an exception, and the first line of its message."""
    error = getattr(error, "inner_exception", error)  # torch.compile wraps what a back end raises
    lines = [line for line in str(error).splitlines() if line.strip()]
    # OpenVINO starts with the places in its source through which the exception has passed.
    line = next((line for line in lines if not line.rstrip().endswith(":")), lines[0] if lines else "")
    return textwrap.shorten(f"{type(error).__name__}: {line}".removesuffix(": "), 240, placeholder=" ...")
