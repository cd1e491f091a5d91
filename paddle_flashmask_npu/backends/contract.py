"""What a backend is given, and what it must return.

A backend is a folder here, with one line in ``registry.py``. Its package offers the functions of `Backend`, and loads
them lazily, so that ``explain`` works without Paddle. The folder holds:

* ``backend.py``: those functions. It may add ``reservation``, which is like ``refusal`` but binds only a call that
  names no backend, and the functions of `BackendWithStatistics`.
* ``explain.py``: ``explain(request)``, which gives an `Explanation` and needs NumPy only.
* ``nsa.py``, if it has a kernel for NSA's selected attention: see ``nsa_contract.py``.
* ``selfcheck.py``, if it checks its device at first use: ``checks(place)``, which yields each `Check`.
* ``details.py``, if ``flashmask doctor`` should say more about its device: ``details()``, which gives those lines.

A backend's arguments have been checked, no axis is empty, and gradient recording is off. Query, key and value are
``[batch, length, heads, dim]``, of one dtype, with any strides.

An array with a head axis of size ``n`` (the mask, the block mask, keys and values) serves query head ``h`` from its
entry ``h // (heads // n)``. A batch axis of size 1 serves every batch row.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from ..masks import FlashMask
from ..masks.positions import Positions
from .dropout import Dropout


class AttentionParams(NamedTuple):
    """Everything about one attention call but its query, key and value.

    A score is ``scale * q.k``, then ``softcap * tanh(score / softcap)``, then plus the bias, then minus
    ``slope * distance`` (see `Positions`), or minus the slope times that distance's root.
    """

    mask: FlashMask
    """Over this call's own rows and columns."""
    positions: Positions
    """Where those rows and columns lie in the whole sequence."""
    scale: float
    softcap: float | None = None
    bias: Tensor | None = None
    """``[batch or 1, heads or 1, queries or 1, keys or 1]``, in any float dtype, over this call's own axes."""
    bias_needs_grad: bool = False
    alibi_slopes: Tensor | None = None
    """float32 ``[batch or 1, heads]``, contiguous, on the query's device, for this call's own heads."""
    alibi_sqrt: bool = False
    block_mask: NDArray[np.bool_] | None = None
    """``[batch or 1, n, row blocks, column blocks]``, over this call's own heads but **global** rows and columns."""
    dropout: Dropout | None = None
    first_head: int = 0
    """The global number of this call's first query head, which dropout uses."""
    has_sink: bool = False
    """Whether a sink joins the result afterwards. Its gradients need the output before it is rounded."""


class Gradients(NamedTuple):
    """The result of a backend's backward pass."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None = None
    """float32, in the bias's shape, if `AttentionParams.bias_needs_grad`."""


class Backend(Protocol):
    def unavailable(self) -> str | None:
        """Return why this backend can't run on this machine, or None if it can."""

    def refusal(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> str | None:
        """Return why it can't run this call, forward and backward, or None if it can."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, *, float32_out: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the output, ``[batch, queries, heads, value dim]``, and the LSE, float32 ``[batch, heads, queries]``.

        The output has the query's dtype, unless ``float32_out`` is set, as it is for one of several to be merged.
        A row that sees nothing has output 0 and LSE ``-inf``. Dropout doesn't change the LSE.
        """

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        params: AttentionParams,
        *,
        float32_out: bool = False,
    ) -> Gradients:
        """Return this call's share of the gradients, in the query's dtype, or in float32 with ``float32_out``.

        ``out`` and ``lse`` may come from a larger attention over the same rows. ``grad_out`` has the query's dtype.
        ``out`` has that dtype too, or is float32.
        """


class BackendWithStatistics(Protocol):
    """What a backend may add if making an LSE costs it kernels. It serves calls that have no bias, sink or dropout."""

    def forward_without_lse(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> tuple[Tensor, Sequence[Tensor]] | None:
        """Return the output and the backend's own softmax statistics, or None if this call should use `forward`."""

    def backward_without_lse(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        statistics: Sequence[Tensor],
        grad_out: Tensor,
        params: AttentionParams,
    ) -> Gradients:
        """Return the gradients, in the query's dtype, from the results of `forward_without_lse`."""
