"""The flat layout's arithmetic, against fairscale's own cutting."""

from types import SimpleNamespace

import torch
from fairscale.nn.data_parallel import FullyShardedDataParallel
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_ckpt_upgrade.checkpoint.flat_layout import Member, ParameterBlock, Piece, padding
from fairseq_ckpt_upgrade.checkpoint.moments import rank_slice
from fairseq_ckpt_upgrade.tensors.derived import box, tiled
from fairseq_ckpt_upgrade.tensors.torch_bridge import from_torch, to_torch

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
shapes = st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple)


def test_exact_offsets_from_four_ranks_to_three():
    holder = ParameterBlock("flat", (Member("a", (2, 3)), Member("b", (4,))), flattened=True)
    assert list(holder.pieces(1, 4)) == [Piece("a", 3, 6, 0)]
    assert list(holder.pieces(1, 3)) == [Piece("a", 4, 6, 0), Piece("b", 0, 2, 2)]
    assert [padding(10, rank, 8) for rank in range(8)] == [0, 0, 0, 0, 0, 2, 2, 2]


@seeded
@given(st.lists(shapes, min_size=1, max_size=5), st.integers(1, 40))
def test_every_rank_holds_what_fairscale_gives_it(member_shapes, world_size):
    holder = ParameterBlock(
        "flat", tuple(Member(str(n), shape) for n, shape in enumerate(member_shapes)), flattened=True
    )
    whole = torch.arange(1.0, holder.numel + 1)
    members = dict(zip(map(str, range(9)), whole.split([member.numel for member in holder.members])))
    for rank in range(world_size):
        expected, padded = FullyShardedDataParallel._get_shard(SimpleNamespace(rank=rank, world_size=world_size), whole)
        built = torch.zeros(holder.shape(world_size))
        for name, start, stop, position in holder.pieces(rank, world_size):
            built[position : position + stop - start] = members[name][start:stop]
        assert torch.equal(built, expected)
        assert torch.equal(to_torch(rank_slice(from_torch(whole), rank, world_size)), expected)
        assert padding(holder.numel, rank, world_size) == padded


@seeded
@given(st.integers(2, 7), st.integers(2, 7), st.data())
def test_boxes_and_tiles_are_torch_slices(height, width, data):
    whole = torch.arange(height * width).view(height, width)
    row, column = data.draw(st.integers(1, height - 1)), data.draw(st.integers(1, width - 1))
    corners = [(0, 0), (0, column), (row, 0), (row, column)]
    parts = [whole[:row, :column], whole[:row, column:], whole[row:, :column], whole[row:, column:]]
    joined = tiled(whole.shape, corners, [from_torch(part) for part in parts])
    assert torch.equal(to_torch(joined), whole)
    for corner, part in zip(corners, parts):
        assert torch.equal(to_torch(box(joined, corner, part.shape)), part)
