"""Where the releases of Deeplearning4j give different meanings to the same numbers.

A file does not name the release that wrote it, but these marks narrow it down:

| Mark | Releases |
|---|---|
| A layer is tagged by a wrapper, not by "@class" | Up to 1.0.0-alpha |
| The parameters' buffer counts in 32 bits | Up to 1.0.0-beta |
| It starts with LONG_SHAPE | beta2 and beta3, of which only the latter has the field legacyBatchScaledL2 |
| It starts with MIXED_DATA_TYPES | From beta4 |
| A 1-D convolution has the field rnnDataFormat | From beta7 |
"""

import numpy as np

from hotloop.kernels.core.checks import Array

from .archive import Archive
from .arrays import MODES_OF_32_BITS
from .entries import Entry

CONV1D_LAYOUTS = "beta7", "M1"
_BATCH_NORM_FIELDS_FROM_BETA3 = "cudnnAllowFallback", "useLogStd"
_ROUNDING = 0.01  # how far, as a share, a running average in half precision can fall below its smallest term
_SAY_WHICH = (
    "Give variance_includes_eps=True if DL4J 1.0.0-beta or earlier trained the layer without cuDNN, and otherwise False"
)


class Release:
    """What a file shows of the release that wrote it, and what the user has said where it shows too little."""

    def __init__(self, archive: Archive, variance_includes_eps: bool | None, conv1d_layout: str | None) -> None:
        self.buffer_mode = mode = archive.buffer_mode("coefficients.bin")
        self.configuration = top = archive.configuration()
        self.variance_includes_eps, self.conv1d_layout = variance_includes_eps, conv1d_layout
        self.up_to_beta = mode in MODES_OF_32_BITS
        self.up_to_beta2 = self.up_to_beta or (mode == "LONG_SHAPE" and "legacyBatchScaledL2" not in top)

    def plain_variance(self, stored: Array, eps: float, layer: Entry, conf: Entry) -> Array:
        """Batch norm's running variance without eps. Up to 1.0.0-beta, DL4J averaged it with eps added."""
        includes_eps = self.variance_includes_eps
        if includes_eps is None:
            includes_eps = self._adds_eps_before_storing(layer, conf)
            if includes_eps and (stored < eps * (1 - _ROUNDING)).any():
                raise ValueError(
                    f"its release stores the variance with eps = {eps:g} in it, but one is only {stored.min():g}, "
                    f"as after training with cuDNN or an import from Keras. {_SAY_WHICH}"
                )
        return stored.astype(np.float64) - eps if includes_eps else stored

    def _adds_eps_before_storing(self, layer: Entry, conf: Entry) -> bool:
        if "@class" not in layer:
            return True
        if self.up_to_beta:
            misfits = [field for field in _BATCH_NORM_FIELDS_FROM_BETA3 if field in layer]
        else:
            misfits = ["l1ByParam"] if "l1ByParam" in conf and not self.up_to_beta2 else []
        if misfits:
            raise ValueError(
                f"the file does not tell whether the variance has eps in it: no release writes both the field "
                f"{misfits[0]} and this header of coefficients.bin, {self.buffer_mode}. {_SAY_WHICH}"
            )
        return self.up_to_beta

    def conv1d_has_taps_first(self, layer: Entry) -> bool:
        """Whether the weights are (taps, in, out), as from 1.0.0-M1, and not (out, in, taps)."""
        if self.conv1d_layout is None and "rnnDataFormat" in layer:
            raise ValueError(
                "DL4J 1.0.0-beta7 and 1.0.0-M1 write a 1-D convolution alike, but read its weights in different "
                "orders. Give conv1d_layout='beta7' or conv1d_layout='M1', for the release that trained it"
            )
        return self.conv1d_layout == "M1"
