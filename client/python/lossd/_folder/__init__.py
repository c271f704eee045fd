"""A teacher's head and states in a folder, as `lossd precompute` writes it.

Every file is safetensors. Its metadata has `lossd_format`, which is 1; `lossd`, which is a JSON
object; and `lossd_checksum`, which is that text's. The object has the teacher's version in
`teacher`, and each tensor's dtype, shape and checksum in `tensors`. A checksum is the first 8 bytes
of the canonical XXH3-128, as a signed big-endian integer.

`head.safetensors` holds `weight`, and `bias` if there is one. Its object also has `name`,
`tokenizer`, `input_vocab`, `max_length`, `logit_scale` and `softcap`.

Each `states-*.safetensors` is a shard. Shards are independent, so those of one teacher may be
copied between folders. A shard holds these tensors:

- `token_ids` has the sequences' tokens, end to end.
- `scored` has the bounds of each sequence's runs of scored tokens: begin, end, begin, end and so
  on.
- `states` has a row for each scored token. Its checksums are in `sequences`.
- `sequences` has a row for each sequence: the checksum of its tokens; its first token and their
  count; its first bound and their count; its first row; the checksum of its tokens and bounds; and
  the checksum of its states.
"""
