"""NSA's selected attention on the C++ kernel. Tensors are ``[1, tokens, heads, dim]``."""

from paddle import Tensor

from ..contract import Gradients
from ..nsa_contract import Selection
from .launch import Launch
from .records import selection_record


def refusal(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> None:
    """Return no reason to refuse, since the kernel takes every call."""
    return None


def forward(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of each row's attention to the blocks of keys that it lists."""
    launch = Launch("flashmask_selected_forward", query, value, selection.scale, _pairs_per_head(selection))
    return launch.forward(query, key, value, (selection_record(selection),))


def backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, selection: Selection
) -> Gradients:
    """Return the gradients of the query, the key and the value."""
    launch = Launch("flashmask_selected_backward", query, value, selection.scale, _pairs_per_head(selection))
    return launch.backward(query, key, value, out, lse, grad_out, (selection_record(selection),))


def _pairs_per_head(selection: Selection) -> int:
    """Return an upper bound on one head's visible pairs, from which the number of threads is chosen."""
    queries, _, blocks_per_row = selection.block_indices.shape
    keys_per_row = min(blocks_per_row * selection.block_size, selection.key_bounds[-1])
    return int(queries * keys_per_row)
