"""Moving draws, when a new value falls inside an axis or chunks take another length; and clearing up after that.

Nothing is moved in place. The draws get second names, which no layout mentions until all of them exist, so a kill
changes nothing. The first names go when a later run finds that readers have been given the new ones.
"""

import itertools
from dataclasses import replace

from gmdist.sweep.store.chunks import Chunks
from gmdist.sweep.store.geometry import DRAW_STYLES
from gmdist.sweep.store.inventory import Inventory, chunk_files
from gmdist.sweep.store.layout import Layout
from gmdist.sweep.store.objects import Objects
from gmdist.sweep.store.rounds import Round


def clear_up(objects: Objects, layout: Layout, found: Inventory, published: Round) -> None:
    """Delete chunks that neither the layout nor the published round uses, and carried ones that have been taken in."""
    geometry, chunks = layout.geometry, Chunks(objects, layout)
    if unused := found.styles - {geometry.key_style, published.draw_style}:
        published.wait_for_readers_of_the_last()
        for name in geometry.arrays:
            objects.delete([key for key, style, _, _ in chunk_files(objects, name) if style in unused])
    for cell, pieces in found.carried.items():
        missing = set(found.missing(cell, geometry.chunks(layout.n_samples[cell])).tolist())
        for piece in pieces:
            if missing.isdisjoint(over := geometry.chunks_over(piece)):
                if piece != geometry.samples(over.start):  # or it is a present chunk's receipt too
                    objects.delete([chunks.receipt_key(cell, piece)])
                objects.delete(chunks.carried_keys(cell, piece).values())


def with_unused_keys(old: Layout, new: Layout, published: Round, step: int) -> Layout:
    """The new layout, with a style of key and a chunk length that the store has never had together.

    A Dataset that was opened long ago then finds no chunk, or one of the wrong size, and never another cell's.
    Once every style has served, the chunks grow by a `step`, which means writing them again.
    """
    used, geometry = [*old.earlier_arrangements, old.geometry.arrangement], new.geometry
    # The last style needs two dimensions to differ from the second.
    styles = DRAW_STYLES if geometry.axes else DRAW_STYLES[:-1]
    free = [style for style in styles if style not in (old.geometry.key_style, published.draw_style)]
    candidates = (
        replace(geometry, key_style=style, chunk_length=length)
        for length in itertools.count(geometry.chunk_length, step)
        for style in free
    )
    unused = next(each for each in candidates if each.arrangement not in used)
    return replace(new, geometry=unused, earlier_arrangements=used)


def give_second_names(objects: Objects, old: Layout, found: Inventory, new: Layout) -> None:
    """To the chunks that were `found`, so that the new layout finds them."""
    before, new_number = Chunks(objects, old), new.geometry.cells_of(old.geometry.axes)

    def move(place: tuple[int, int]) -> None:
        cell, chunk = place
        if new.geometry.chunk_length == old.geometry.chunk_length:
            targets = {name: new.geometry.key(name, new_number[cell], chunk) for name in old.arrays_of(cell)}
        else:
            targets = before.carried_keys(cell, old.geometry.samples(chunk))
        for name, key in before.keys(cell, chunk).items():
            objects.copy(key, targets[name])

    objects.each(move, found.chunks())
