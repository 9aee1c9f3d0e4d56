"""The dtypes that exist only inside a plan. Only the compiler imports them, and so ml_dtypes."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from dragonlite.core.dtypes import FLOAT32, TRAITS, Traits

BFLOAT16, FLOAT16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
#: The floats of 16 bits, by the name of the precision that uses each.
HALVES = {"bfloat16": BFLOAT16, "float16": FLOAT16}
INT8, INT16, UINT16 = map(np.dtype, ("int8", "int16", "uint16"))

TRAITS[BFLOAT16] = Traits("float", BFLOAT16, FLOAT32, FLOAT32, internal=True)
TRAITS[FLOAT16] = Traits("float", FLOAT16, FLOAT32, FLOAT32, internal=True)
TRAITS[INT8] = Traits("signed", INT8, INT8, INT8, internal=True)
TRAITS[INT16] = Traits("signed", INT16, INT16, INT16, internal=True)
TRAITS[UINT16] = Traits("unsigned", UINT16, UINT16, UINT16, internal=True)
