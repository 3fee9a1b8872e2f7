"""Moving draws, when a new value falls inside an axis or chunks take another length; and clearing up after that.

Nothing is moved in place. The draws get second names, which no layout mentions until all of them exist, so a kill
changes nothing. The first names go when a later run finds that readers have been given the new ones.
"""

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


def rearranged(objects: Objects, old: Layout, found: Inventory, new: Layout, published: Round) -> Layout:
    """Give the chunks that were `found` their names under the new layout. Returns that, with its style of key."""
    style = next(each for each in DRAW_STYLES if each not in (old.geometry.key_style, published.draw_style))
    new = replace(new, geometry=replace(new.geometry, key_style=style))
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
    return new
