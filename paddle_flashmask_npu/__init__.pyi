from . import integrations as integrations
from . import masks as masks
from . import parallel as parallel
from .alibi import alibi_bias as alibi_bias
from .alibi import alibi_slopes as alibi_slopes
from .attention import flashmask_attention as flashmask_attention
from .attention import varlen_attention as varlen_attention
from .backends.explain import explain as explain
from .collator import FlashMaskCollator as FlashMaskCollator
from .installation import install as install
from .masks import FlashMask as FlashMask
from .nsa import NativeSparseAttention as NativeSparseAttention
from .nsa import nsa_selected_attention as nsa_selected_attention
from .packing import PackedBatchSampler as PackedBatchSampler
from .packing import pack_documents as pack_documents
from .packing import pack_stream as pack_stream
from .padding import cu_seqlens_from_position_ids as cu_seqlens_from_position_ids
from .padding import pad_input as pad_input
from .padding import prepare_flashmask_inputs as prepare_flashmask_inputs
from .padding import sequence_parallel_pad_inputs as sequence_parallel_pad_inputs
from .padding import unpad_input as unpad_input
from .pylayers import index_first_axis as index_first_axis
from .pylayers import index_put_first_axis as index_put_first_axis

__version__: str
