"""The three kernels. One program owns a strip of queries or of keys, so there are no atomics and bits repeat.

Arguments are flat and matched by name, because Triton for Ascend has no tuples. Logits are in base 2.

==========================  ==========================================================================================
``x``, ``x_batch``, ...     ``[batch, tokens, heads, dim]`` and its first three strides; the last stride is 1
``tasks``, ``spans``        the work, as `tables.Schedule` describes it
``runs``                    int32 ``[planes, RUNS, 2, padded_keys]``: the start and end of each run of visible rows
``blocks``                  int8 ``[planes, row_blocks, column_blocks]``, read only if ``BLOCKS``
``row_ids``, ``diagonal``   int32 ``[padded_queries]``, and ``column_ids`` ``[padded_keys]``: the global positions
``slopes``                  float32 ``[batch or 1, heads]``, read only if ``ALIBI``, which is 1, or 2 for the root
``lse``                     float32 ``[batch, heads, queries]``
``row_terms``               float32 ``[batch, heads, 2, padded_queries]``: the base-2 LSE, and ``out . grad_out``
``gain``, ``cap``           a logit is ``gain * q.k``, or ``cap * tanh(gain * q.k)`` if ``SOFTCAP``
``HEIGHT``, ``WIDTH``       the queries and the keys in a tile
==========================  ==========================================================================================
"""
