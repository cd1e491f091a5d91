"""Keeping ALiBi accurate on rows whose visible keys are all far away.

With a slope of 0.7 and a nearest key 6,000 tokens off, every score of a row is near -4,200, where float32 has steps
of 0.0005. Softmax ignores a constant, so such a row can count its distances from an *origin* of its own: with an origin
of 6,000, keys at 6,000, 6,001 and 6,002 cost 0, 0.7 and 1.4. The subtraction is of integers, and so is exact.

A first, ordinary pass finds these rows by their LSE. Only a call that has one pays for another pass.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .contract import AttentionParams

# Up to these penalties, the rounding of a score stays well inside the accuracy bound of the inputs' dtype.
_LARGEST_FLOAT32_PENALTY = 2**6
_LARGEST_HALF_PENALTY = 2**12
_FLOAT32_STEP = 2.0**-23


@dataclass(frozen=True)
class AlibiOrigins:
    """Where each row starts to count ALiBi's distance. Both arrays are ``[batch, heads, queries]``.

    Attributes:
        distances: int32, on the device. It is 0 for an ordinary row.
        penalties: float64, on the host: the ALiBi penalty at each origin, which the row's scores leave out.
    """

    distances: Tensor
    penalties: NDArray[np.float64]

    def true_lse(self, shifted_lse: Tensor) -> Tensor:
        """Return the LSE of the real scores, given that of a forward pass which used these origins."""
        return self._on_device(shifted_lse.numpy() - self.penalties)

    def shifted_lse(self, lse: Tensor, recomputed_lse: Tensor) -> Tensor:
        """Return the LSE for a backward pass which uses these origins.

        ``lse`` is that of the real scores, and has lost its last digits. ``recomputed_lse`` comes from a forward pass
        with these origins and has them, but it covers only this call's keys, and ``lse`` may cover more. So it serves
        the rows on which the two agree to within rounding.
        """
        rounded = lse.numpy() + self.penalties
        recomputed = recomputed_lse.numpy()
        with np.errstate(invalid="ignore"):  # Both are -inf for a row that sees nothing.
            agrees = abs(recomputed - rounded) < _FLOAT32_STEP * abs(self.penalties)
        return self._on_device(np.where(agrees, recomputed, rounded))

    def _on_device(self, lse: NDArray[np.float64]) -> Tensor:
        return paddle.to_tensor(lse.astype(np.float32), place=self.distances.place)


ForwardPass = Callable[[Tensor, Tensor, Tensor, AttentionParams, bool, AlibiOrigins | None], tuple[Tensor, Tensor]]
"""One pass of a backend: ``(query, key, value, params, float32_out, origins)`` gives the output and the LSE."""


def forward_with_alibi(
    forward_pass: ForwardPass, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, float32_out: bool
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of a call with ALiBi: from one pass, or from a second if some row is distant."""
    out, lse = forward_pass(query, key, value, params, float32_out, None)
    origins = _find_origins(lse, query, params)
    if origins is None:
        return out, lse
    out, shifted_lse = forward_pass(query, key, value, params, float32_out, origins)
    return out, origins.true_lse(shifted_lse)


def origins_for_backward(
    forward_pass: ForwardPass, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, lse: Tensor
) -> tuple[AlibiOrigins | None, Tensor]:
    """Return the origins and the LSE for the backward pass of a call with ALiBi, whose origins may be None."""
    origins = _find_origins(lse, query, params)
    if origins is None:
        return None, lse
    _, recomputed_lse = forward_pass(query, key, value, params, False, origins)
    return origins, origins.shifted_lse(lse, recomputed_lse)


def _find_origins(lse: Tensor, query: Tensor, params: AttentionParams) -> AlibiOrigins | None:
    """Return origins for a call with ALiBi and this ``[batch, heads, queries]`` LSE, or None if no row is distant."""
    assert params.alibi_slopes is not None
    limit = _LARGEST_FLOAT32_PENALTY if query.element_size() == 4 else _LARGEST_HALF_PENALTY
    # A distant row's LSE is about minus the penalty of its heaviest key, which is near enough for an origin.
    host_lse = lse.numpy()
    is_large = abs(host_lse) > limit
    if not is_large.any():
        return None
    slopes = params.alibi_slopes.numpy().astype(np.float64)[:, :, None]
    is_distant = is_large & np.isfinite(host_lse) & (np.sign(host_lse) == -np.sign(slopes))
    if not is_distant.any():
        return None
    power = 0.5 if params.alibi_sqrt else 1.0
    penalty_in_slopes = np.divide(-host_lse, slopes, out=np.zeros(host_lse.shape), where=is_distant)
    distances = np.rint(penalty_in_slopes ** (1 / power)).clip(max=np.iinfo(np.int32).max)
    return AlibiOrigins(
        distances=paddle.to_tensor(distances.astype(np.int32), place=lse.place),
        penalties=slopes * distances**power,
    )
