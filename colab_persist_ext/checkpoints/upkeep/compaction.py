"""Moves live chunks out of wasteful packs, a little with each save.

Nothing is rewritten in place. New checkpoints just stop referring to those packs, which then
leave with the last old checkpoint that does.
"""

from collections import Counter
from collections.abc import Collection

from colab_persist_ext.checkpoints.format.layout import DamageError
from colab_persist_ext.checkpoints.format.pack_reader import PackReader
from colab_persist_ext.checkpoints.format.pack_writer import PackWriter
from colab_persist_ext.checkpoints.format.tree import Chunk, Tree, chunks_of

_SMALL_PACK = 4 << 20
_MAX_SMALL_PACKS = 32
_MIN_LIVE_SHARE = 0.25
_BYTES_PER_SAVE = 16 << 20


def compact(
    trees: Collection[Tree], old_packs: dict[str, int], reader: PackReader, writer: PackWriter
) -> set[str]:
    """Copy the chunks that are worth moving, and point the entries of `trees` at the copies.

    Returns the packs that turned out to be damaged.
    """
    live = {chunk for chunk in chunks_of(trees) if chunk.pack in old_packs}
    wasteful = _choose(live, old_packs)
    damaged: set[str] = set()
    if not wasteful:
        return damaged

    def checked(chunk: Chunk, blob: memoryview) -> tuple[Chunk, bytes]:
        try:
            reader.decode(chunk, blob)
        except DamageError:
            damaged.add(chunk.pack)
        return chunk, bytes(blob)

    moved = {
        chunk: writer.append(chunk.digest, chunk.size, blob)
        for chunk, blob in reader.map(checked, (chunk for chunk in live if chunk.pack in wasteful))
        if chunk.pack not in damaged
    }
    for tree in trees:
        for path, entry in tree.items():
            if any(chunk in moved for chunk in entry.chunks):
                tree[path] = entry._replace(chunks=tuple(moved.get(c, c) for c in entry.chunks))
    # Pages of the file list that have not changed must leave those packs too.
    for digest in [digest for digest, chunk in writer.known.items() if chunk.pack in wasteful]:
        del writer.known[digest]
    return damaged


def _choose(live: set[Chunk], sizes: dict[str, int]) -> set[str]:
    used = Counter(dict.fromkeys(sizes, 0))
    for chunk in live:
        used[chunk.pack] += chunk.length
    crowded = sum(size < _SMALL_PACK for size in sizes.values()) > _MAX_SMALL_PACKS
    chosen, budget = set(), _BYTES_PER_SAVE
    for pack, count in reversed(used.most_common()):
        wasteful = crowded if sizes[pack] < _SMALL_PACK else count < sizes[pack] * _MIN_LIVE_SHARE
        if wasteful and count <= budget:
            chosen.add(pack)
            budget -= count
    return chosen
