"""Who sends which elements to whom.

Source and target tiles intersect in *cells*. Each source term of a cell is added into one target term,
by preference one whose ranks hold it already. Then one of two schemes fills that term's replicas:

- Direct, in one step: every replica fetches the terms that it lacks.
- Shared, in two: some replicas each build a part of the cell, and then pass it to the rest. A sum is thus
  computed once, which costs the fewest bytes and gives all replicas the same bits. A few senders with many
  receivers use it too, and send each element once.

A rank works out its own moves in time linear in the number of ranks, and never lists those of the others.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from globalmode.boxing.geometry import Holdings, cut, intersection, volume
from globalmode.layouts import Layout, Region

_SMALLEST_PART = 64  # Elements. Cutting finer adds messages, and spreads no load worth spreading.
_MOST_SHARES = 4096  # Into which all the receivers together divide what they ask of a term's holders.
_SMALLEST_RELAYED = 1 << 14  # Elements. Below this, a second step costs more than the senders save.


class Send(NamedTuple):
    peer: int
    region: Region


class Build(NamedTuple):
    """A region of the result: the sum, in this order, of what `sources` hold. One may be this rank."""

    region: Region
    sources: tuple[int, ...]


class Moves(NamedTuple):
    """One rank's share of a step. Between two ranks, sends and builds are listed in the same order."""

    sends: list[Send]
    builds: list[Build]


class _Cell(NamedTuple):
    region: Region
    source_tile: int
    target_tile: int
    target_term: int


class Routing:
    """The moves from one layout to another, for any rank."""

    def __init__(self, source: Layout, target: Layout) -> None:
        self.source, self.target = have, want = Holdings(source), Holdings(target)
        self._same_ranks = have.seats.keys() == want.seats.keys()
        size = math.prod(source.shape)

        # The ranks in both placements, by the cell of which they hold a term.
        self._residents: dict[tuple[int, int], list[int]] = defaultdict(list)
        for rank, seat in want.seats.items():
            if rank in have.seats:
                self._residents[have.seats[rank].tile, seat.tile].append(rank)

        self._homes: dict[tuple[int, int], dict[int, int]] = {}
        """For each cell with residents: the target term in which most of a source term's holders sit."""
        in_place = inhabited = with_all_replicas = 0
        for cell, ranks in self._residents.items():
            elements = volume(intersection(have.regions[cell[0]], want.regions[cell[1]]))
            if not elements:
                continue
            homes = self._homes[cell] = {}
            pairs = Counter((have.seats[rank].term, want.seats[rank].term) for rank in ranks)
            for (term, home), count in pairs.most_common():
                if term not in homes:
                    homes[term] = home
                    in_place += elements * (count == want.replicas)
            inhabited += elements
            with_all_replicas += elements * (len(ranks) == want.replicas)

        self.is_local = in_place == size * have.terms
        self.addends = self._most_addends(inhabited == size)
        """The most source terms that add up to one target term."""
        if want.replicas == 1 or self.is_local:
            self.is_shared = False
        elif self.addends > 1:
            # Two ranks that hold a term each can swap them: as few bytes, and both add the same numbers.
            self.is_shared = not (have.terms == 2 and want.terms == 1 and with_all_replicas == size)
        else:
            senders = sum(volume(region) > 0 for region in have.regions) * have.terms * have.replicas
            receivers = sum(volume(region) > 0 for region in want.regions) * want.replicas
            self.is_shared = receivers > 2 * senders and want.replicas > 2 and size >= _SMALLEST_RELAYED

    def first_step(self, rank: int) -> Moves:
        """From the source pieces into the result."""
        moves = Moves([], [])
        for cell in self._cells_to_build(rank):
            terms = self._terms(cell)
            for part in self._parts_built_by(rank, cell):
                if len(terms) == 1:
                    shares = self._suppliers(rank, cell, terms[0], part)
                    moves.builds.extend(Build(share, (supplier,)) for supplier, share in shares)
                else:
                    sources = tuple(self._supplier(rank, cell, term) for term in terms)
                    moves.builds.append(Build(part, sources))
        if rank in self.source.seats and not self.is_local:
            moves.sends.extend(self._first_sends(rank))
        return moves

    def second_step(self, rank: int) -> Moves:
        """In the shared scheme, from the builders' results into those of the other replicas."""
        moves = Moves([], [])
        for cell in self._cells_to_build(rank):
            needy = self._needy(cell)
            if rank in self._keepers(cell) and self._addends(cell) == 1:
                continue
            for builder, part in self._shared_parts(cell, needy):
                if builder == rank:
                    moves.sends.extend(Send(peer, part) for peer in needy if peer != rank)
                else:
                    moves.builds.append(Build(part, (builder,)))
        return moves

    def _first_sends(self, rank: int) -> Iterator[Send]:
        tile, term, _ = self.source.seats[rank]
        for target_tile, region in self.target.overlaps(self.source.regions[tile]):
            cell = _Cell(region, tile, target_tile, self._home(tile, target_tile, term))
            if self.is_shared:
                parts = self._shared_parts(cell, self._needy(cell))
            else:
                parts = [(replica, region) for replica in self._replicas(cell)]
            is_sum = self.source.replicas > 1 and self._addends(cell) > 1
            for builder, part in parts:
                if builder == rank:
                    continue
                if is_sum:
                    share = part if self._supplier(builder, cell, term) == rank else None
                else:
                    share = self._share_of(rank, builder, cell, term, part)
                if share is not None:
                    yield Send(builder, share)

    # Which source terms go into which target term

    def _home(self, source_tile: int, target_tile: int, term: int) -> int:
        if self.target.terms == 1:
            return 0
        homes = self._homes.get((source_tile, target_tile), {})
        if term in homes:
            return homes[term]
        if self.target.replicas == 1:
            return (source_tile + term) % self.target.terms
        # Every target term in use must be copied to its replicas, so use no more of them than needed.
        return next(iter(homes.values()), source_tile % self.target.terms)

    def _terms(self, cell: _Cell) -> Sequence[int]:
        terms = range(self.source.terms)
        if self.target.terms == 1:
            return terms
        return [t for t in terms if self._home(cell.source_tile, cell.target_tile, t) == cell.target_term]

    def _addends(self, cell: _Cell) -> int:
        """How many `_terms` there are. A sender asks for every cell, so this does not list them."""
        total, count = self.source.terms, self.target.terms
        if count == 1:
            return total
        homes = self._homes.get((cell.source_tile, cell.target_tile), {})
        at_home = sum(home == cell.target_term for home in homes.values())
        if self.target.replicas == 1:
            dealt = range((cell.target_term - cell.source_tile) % count, total, count)
            return at_home + len(dealt) - sum(term in dealt for term in homes)
        takes_strangers = self._home(cell.source_tile, cell.target_tile, -1) == cell.target_term
        return at_home + takes_strangers * (total - len(homes))

    def _most_addends(self, all_cells_inhabited: bool) -> int:
        total, count = self.source.terms, self.target.terms
        if total == 1 or count == 1:
            return total
        if self.target.replicas == 1:
            return -(-total // count)  # Near enough: it only names the step.
        if not all_cells_inhabited:
            return total
        cells = (_Cell((), *tiles, t) for tiles, homes in self._homes.items() for t in set(homes.values()))
        return max(map(self._addends, cells), default=1)

    # Which replicas build which part of a cell

    def _cells_to_build(self, rank: int) -> Iterator[_Cell]:
        if rank in self.target.seats:
            tile, term, _ = self.target.seats[rank]
            for source_tile, region in self.source.overlaps(self.target.regions[tile]):
                cell = _Cell(region, source_tile, tile, term)
                if self._addends(cell):
                    yield cell

    def _replicas(self, cell: _Cell) -> list[int]:
        return self.target.holders[cell.target_tile, cell.target_term]

    def _keepers(self, cell: _Cell) -> list[int]:
        """The replicas that hold one of the cell's terms."""
        tiles = cell.source_tile, cell.target_tile
        ranks = [r for r in self._residents.get(tiles, ()) if self.target.seats[r].term == cell.target_term]
        return [r for r in ranks if self._home(*tiles, self.source.seats[r].term) == cell.target_term]

    def _needy(self, cell: _Cell) -> list[int]:
        """The replicas that do not hold the cell's value."""
        if self._addends(cell) > 1 or not (keepers := set(self._keepers(cell))):
            return self._replicas(cell)
        return [rank for rank in self._replicas(cell) if rank not in keepers]

    def _shared_parts(self, cell: _Cell, needy: list[int]) -> list[tuple[int, Region]]:
        if not needy:
            return []
        builders = self._keepers(cell) if self._addends(cell) > 1 else []
        most = len(builders)
        if not builders:
            # Each cell of a tile starts at a later replica, so that each builds about one part of the tile.
            builders = needy
            most = -(-len(needy) // self.source.count_overlaps(self.target.regions[cell.target_tile]))
        parts = cut(cell.region, min(most, volume(cell.region) // _SMALLEST_PART))
        first = cell.source_tile * len(parts)
        return [(builders[(first + index) % len(builders)], part) for index, part in enumerate(parts)]

    def _parts_built_by(self, rank: int, cell: _Cell) -> list[Region]:
        if not self.is_shared or (self._addends(cell) == 1 and rank in self._keepers(cell)):
            return [cell.region]
        return [part for builder, part in self._shared_parts(cell, self._needy(cell)) if builder == rank]

    # Which holders of a term supply a builder

    def _supplier(self, builder: int, cell: _Cell, term: int) -> int:
        holders = self.source.holders[cell.source_tile, term]
        return holders[self._first_holder(builder, cell, term)]

    def _first_holder(self, builder: int, cell: _Cell, term: int) -> int:
        seat = self.source.seats.get(builder)
        if seat is not None:
            return seat.replica  # Itself if it holds the term; else its neighbour along the placement's axes.
        seat = self.target.seats[builder]
        return (seat.tile * self.target.replicas + seat.replica + seat.term + term) % self.source.replicas

    def _share_count(self, builder: int, cell: _Cell, term: int, part: Region) -> int:
        """Among how many holders a copy is divided. On the same ranks, neighbours balance the load."""
        if self.source.replicas == 1 or self._same_ranks:
            return 1
        seat = self.source.seats.get(builder)
        if seat is not None and (seat.tile, seat.term) == (cell.source_tile, term):
            return 1
        # Many receivers need fewer shares each, since they begin at different holders.
        most = min(self.source.replicas, max(1, _MOST_SHARES // len(self.target.seats)))
        return min(most, volume(part) // _SMALLEST_PART)

    def _suppliers(self, builder: int, cell: _Cell, term: int, part: Region) -> list[tuple[int, Region]]:
        holders = self.source.holders[cell.source_tile, term]
        first = self._first_holder(builder, cell, term)
        shares = cut(part, self._share_count(builder, cell, term, part))
        return [(holders[(first + index) % len(holders)], share) for index, share in enumerate(shares)]

    def _share_of(self, rank: int, builder: int, cell: _Cell, term: int, part: Region) -> Region | None:
        if self.source.replicas == 1:
            return part
        return dict(self._suppliers(builder, cell, term, part)).get(rank)
