"""What a save costs each rank of a large world. The ranks are generators here, and the test is their post."""

import pickle
import tracemalloc
from unittest import mock

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex

from fp8guard.training.checkpoint import planning
from fp8guard.training.checkpoint.index import Index
from fp8guard.training.checkpoint.planning import WritePlanner
from fp8guard.training.checkpoint.sharding import Place

LLAMA_70B = 2169  # tensors, with two moments for each weight


def fsdp2(rank, size, tensors):
    rows = 8192 // size
    place = Place((8192, 8192), (rank * rows, 0), (rows, 8192), b"one mesh")
    layout = {f"model/layers.{index}.attention.wq.weight": (place, torch.float32) for index in range(tensors)}
    return layout | {"fp8/scale": (Place.entire((3,)), torch.float32)}


def save(planners, layouts, content):
    """Returns each rank's share, the bytes that it sent, and those that it received."""
    stages = [
        planner.plan(layout, [content(rank, name).to_bytes(16, "big") for name in layout], rank)
        for rank, (planner, layout) in enumerate(zip(planners, layouts, strict=True))
    ]
    sent = [next(stage)[0] for stage in stages]
    answers = stages[0].send(dict(enumerate(sent)))
    assert all(stage.send({}) == {} for stage in stages[1:])
    shares = []
    for rank, stage in enumerate(stages):
        try:
            stage.send({0: answers[rank]})
        except StopIteration as end:
            shares.append(end.value)
    return shares, sent, answers


def test_an_ordinary_rank_of_1024_unpickles_next_to_nothing_and_the_plan_is_made_once():
    size, tensors = 1024, 4
    planners, layouts = [WritePlanner() for _ in range(size)], [fsdp2(r, size, tensors) for r in range(size)]
    with mock.patch.object(planning, "dedup_save_plans", wraps=planning.dedup_save_plans) as planned:
        shares, first, answers = save(planners, layouts, lambda rank, name: rank * name.startswith("model"))
        again, second, _ = save(planners, layouts, lambda rank, name: 7 + rank * name.startswith("model"))
    assert planned.call_count == 1 and again == shares
    assert all(share.writes[:tensors] == b"\1" * tensors and not share.renamed for share in shares)
    assert sum(share.writes[tensors] for share in shares) == 1
    assert all(
        len(later) < 16 * (tensors + 1) + 32 < len(each) for each, later in zip(first, second, strict=True)
    )
    assert {len(each.chunks) for each in planners[0].index([]).state_dict_metadata.values()} == {1, size}

    tracemalloc.start()
    pickle.loads(answers[size - 1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak * LLAMA_70B / tensors < 2e6


def test_the_plan_is_made_anew_when_copies_part_or_a_shape_changes():
    planners, layouts = [WritePlanner(), WritePlanner()], [fsdp2(rank, 2, 1) for rank in range(2)]
    assert [share.renamed for share in save(planners, layouts, lambda *_: 0)[0]] == [{}, {}]
    shares = save(planners, layouts, lambda rank, _: rank)[0]
    assert shares == [({"fp8/scale": f"fp8/scale@rank{rank}"}, b"\1\1") for rank in range(2)]
    layouts[1] = layouts[1] | {"buffer/cache": (Place.entire((5,)), torch.int64)}
    save(planners, layouts, lambda *_: 0)
    index = planners[0].index([]).state_dict_metadata
    assert index["buffer/cache"].size == (5,) and "fp8/scale" in index and len(index) == 3


def test_a_rank_of_1024_finds_its_chunks_in_a_few_megabytes(tmp_path):
    size, name = 1024, "model/layers.0.attention.wq.weight"
    planners, layouts = [WritePlanner() for _ in range(size)], [fsdp2(rank, size, 1) for rank in range(size)]
    save(planners, layouts, lambda rank, name: rank * name.startswith("model"))
    tensor = planners[0].index([]).state_dict_metadata[name]
    storage = [
        (MetadataIndex(name, chunk.offsets), _StorageInfo(f"__{rank}_0.distcp", 987_654_321, 263_721))
        for rank, chunk in enumerate(tensor.chunks)
    ]
    one = Index.from_torch({name: tensor}, storage)
    Index(one.files, {f"{name}.{at}": one.tensors[name] for at in range(LLAMA_70B)}).write(tmp_path)

    tracemalloc.start()
    whole = Index.read(tmp_path)
    found = [whole.chunks(key, layouts[700][name][0]) for key in whole.tensors]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == [[((5600, 0), (8, 8192), "__700_0.distcp", 987_654_321, 263_721)]] * LLAMA_70B
    assert peak < 5e6
