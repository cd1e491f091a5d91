"""The kernels. One program owns a strip of queries or of keys, so there are no atomics and bits repeat.

They follow FlashAttention-2, except that a program loops over a list of live tiles: first those that need no masking,
and then those that do. Logits are in base 2. Arguments are flat and matched by name, because Triton for Ascend has no
tuples.

==========================  ==========================================================================================
Argument                    Contents
==========================  ==========================================================================================
``query``, ``key``, ...     ``[batch, tokens, heads, dim]``, with a last stride of 1
``stride_qb``, ...          the query's batch (``b``), token (``t``) and head (``h``) strides, and likewise the others'
``tasks``, ``spans``        the work, as `tables.TileSchedule` describes it
``group_size``              the query heads that share a key head
``runs``                    int32 ``[planes, RUNS, 2, padded_keys]``: the start and end of each run of visible rows
``patterns``, ``bits``      the masked tiles' pairs, as in `tables.TileSchedule`, read for ``runs`` if ``RUNS`` is 0
``block_mask``              int8 ``[planes, row_blocks, column_blocks]``, read only if ``BLOCK_MASK``
``row_ids``, ``diagonal``   int32 ``[padded_queries]``, and ``column_ids`` ``[padded_keys]``: the global positions
``slopes``                  float32 ``[batch or 1, heads]``, read only if ``ALIBI``, which is 1, or 2 for the root
``origins``                 int32 ``[batch, heads, origin_rows]``: what ALiBi takes off a row's distances, or 0 rows
``lse``                     float32 ``[batch, heads, queries]``
``row_stats``               float32 ``[batch, heads, 2, padded_queries]``: the base-2 LSE, and delta, ``out . grad_out``
``qk_scale``, ``cap``       a logit is ``qk_scale * q.k``, or ``cap * tanh(qk_scale * q.k)`` if ``SOFTCAP``
``dropout_scale``           ``1 / (1 - probability)``
``BLOCK_M``, ``BLOCK_N``    the queries and the keys in a tile
``BLOCK_D``, ``BLOCK_DV``   ``DIM`` and ``VALUE_DIM``, rounded up to powers of two
==========================  ==========================================================================================
"""
