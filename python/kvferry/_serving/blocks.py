"""Which of a request's blocks hold which of its tokens."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# A request's block ids, by cache group.
BlockTable = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Group:
    """Layers that share a request's list of blocks."""

    block_tokens: int
    # Whether each block keeps its place and content from the moment at which it is full.
    append_only: bool = False
    # The tokens that a sliding window keeps.
    window: int | None = None
    # For recurrent state and rings: the scratch blocks for speculation that follow the live one.
    scratch_blocks: int | None = None
    # The tokens in each chunk of attention that stays within chunks.
    chunk: int | None = None
    # The id that stands in a block table for a block that has been freed.
    null_block: int | None = None

    def forgets_what_last_token_read(self, tokens: int) -> bool:
        """Whether a block may be freed at this length that computing the last token again needs.

        Both servers must agree, so it goes by the smallest block that either might have.
        """
        if self.chunk:
            return tokens % self.chunk == 0
        freed = tokens - self.window + 1 if self.window else 0
        return freed > 0 and freed % math.gcd(self.block_tokens, 8) == 0


@dataclass(frozen=True)
class Blocks:
    """Some of a request's blocks."""

    # Where their tokens end.
    tokens: int
    # By cache group: the place of the first block in the request, and the blocks' ids.
    groups: dict[int, tuple[int, list[int]]]
    # By cache group: the first token, which may lie inside the first block.
    starts: dict[int, int] = field(default_factory=dict)


def blocks_of(
    starts: Mapping[int, int],
    end: int,
    table: BlockTable,
    groups: Mapping[int, Group],
    senders_block_tokens: Sequence[int] = (),
) -> Blocks:
    """For each group in `starts`: the blocks from that token to `end`, or the state after it."""
    blocks = Blocks(end, {})
    for index, start in starts.items():
        group, ids = groups[index], table[index]
        if group.scratch_blocks is not None:
            blocks.groups[index] = 0, [ids[max(0, len(ids) - 1 - group.scratch_blocks)]]
            continue
        if group.window and senders_block_tokens:
            # The sender frees whole blocks of its own size, which may be smaller than ours.
            size = senders_block_tokens[index]
            start = max(start, (end - group.window + 1) // size * size)
        first, last = start // group.block_tokens, -(-end // group.block_tokens)
        while first < last and ids[first] == group.null_block:
            first += 1
        if start < end and first < last:
            blocks.groups[index], blocks.starts[index] = (first, list(ids[first:last])), start
    return blocks
