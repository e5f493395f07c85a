"""Caches whose tickets both servers can work out, so that no answer need carry them.

One HTTP request is a *family*: a member for each of its prompts and samples. A member's cache is a
*stream* of parts, each an offer of its own. Offers without pages serve as signals.
"""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

# A part leaves when its last token is computed, so short ones leave sooner. Each costs an offer.
PART_TOKENS = 128
# Where each layer of each part costs some dozens of calls into torch.
LONG_PART_TOKENS = 2048
MOST_PARTS = 64

# The prefill server has the request; it has begun to compute it; it has computed all of it.
ANNOUNCED, STARTED, COMPUTED = "announced", "started", "computed"
# The decode server claims this for as long as it wants the cache.
WANTED = "wanted"


def derive(key: str, *words: object) -> str:
    return hmac.digest(key.encode(), repr(words).encode(), "sha256").hex()[:32]


def family_key(request_id: str, secret: str | None) -> str:
    """Where there is a secret, knowing a request's id gives no ticket."""
    return derive(secret or "", "family", request_id)


def refusal_ticket(family: str) -> str:
    """Pulling it says that the decode server has refused the whole family."""
    return derive(family, "refused")


@dataclass(frozen=True)
class Member:
    """A request's place in its family."""

    sample: int = 0
    prompt: int = 0


class Inputs(NamedTuple):
    """Digests of all that decides a prompt's cache, beside the model. What it lacks is empty."""

    # Its tokens, embeddings and cache salt.
    prompt: str
    adapter: str = ""
    # Its images, videos and sounds.
    media: str = ""

    def differences(self, other: "Inputs") -> list[str]:
        names = zip(self._fields, self, other, strict=True)
        return [name for name, ours, theirs in names if ours != theirs]


@dataclass(frozen=True)
class Part:
    start: int
    end: int
    groups: tuple[int, ...]
    # Whether it leaves while prefill runs, or else once that has ended.
    early: bool


@dataclass(frozen=True)
class Paging:
    """How a prefill server cuts its caches up."""

    # By cache group.
    block_tokens: tuple[int, ...]
    # The groups that are streamed. The others free or rewrite blocks while prefill runs.
    early_groups: tuple[int, ...] = ()
    part_tokens: int = PART_TOKENS

    def parts(self, tokens: int, groups: Iterable[int]) -> list[Part]:
        """Early parts end between blocks, since some back ends' pages move only whole."""
        parts = []
        if self.early_groups:
            block = max(self.block_tokens[group] for group in self.early_groups)
            size = -(-max(self.part_tokens, -(-tokens // MOST_PARTS)) // block) * block
            starts = range(0, tokens, size)
            parts = [Part(at, min(at + size, tokens), self.early_groups, True) for at in starts]
        late = tuple(group for group in groups if group not in self.early_groups)
        return parts + [Part(0, tokens, late, False)] * bool(late)


@dataclass(frozen=True)
class Stream:
    key: str
    refusal: str
    parts: int

    @classmethod
    def of(cls, family: str, member: Member, inputs: Inputs, parts: int) -> "Stream":
        """Another prompt has other tickets, so it can neither read nor end this stream."""
        key = derive(family, member.sample, member.prompt, *inputs)
        return cls(key, refusal_ticket(family), parts)

    def ticket(self, name: int | str) -> str:
        """That of a part, or of a signal."""
        return derive(self.key, name)
