import itertools
import random

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from sentence_transformers import InputExample
from sentence_transformers.sentence_transformer import datasets as D
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from ..support import models
from ..support.ranks import logged, rank
from ..support.reference import SGD, assert_same_training, weights
from ..support.spy import Spy, all_rows, numbered, watch

ROWS = numbered(37)


class Endless(IterableDataset):
    def __iter__(self):
        return (InputExample(texts=["bap"], label=number) for number in itertools.count())


class SplitAmongWorkers(IterableDataset):
    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        worker = get_worker_info()
        return iter(ROWS[worker.id :: worker.num_workers])


class Batches:
    collate_fn = None

    def __len__(self):
        return 8

    def __iter__(self):
        return (self.collate_fn(ROWS[start : start + 5]) for start in range(0, len(ROWS), 5))


class Underestimate(list):
    def __len__(self):
        return super().__len__() - 1


def own_part():
    loader = DataLoader(ROWS[:30] if rank() else ROWS[30:], batch_size=4)
    loader.sharded = True
    return loader


class OwnSampler(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))


def shuffled():
    return random.SystemRandom().sample(ROWS, len(ROWS))


def shuffled_without_a_seed():
    torch.seed()
    return DataLoader(ROWS, batch_size=4, shuffle=True)


def with_distributed_sampler():
    rows = shuffled()
    return DataLoader(rows, 4, sampler=DistributedSampler(rows, 2, rank()))


LOADERS = {
    "in order": lambda: DataLoader(ROWS, batch_size=4),
    "shuffled without a seed": shuffled_without_a_seed,
    "differently ordered data": lambda: DataLoader(shuffled(), batch_size=4),
    "DistributedSampler": with_distributed_sampler,
    "a sampler that shards": lambda: DataLoader(ROWS, 4, sampler=OwnSampler(ROWS, 2, rank())),
    "declared as sharded": own_part,
    "prepared by Accelerate": lambda: Accelerator().prepare(DataLoader(ROWS, batch_size=4, shuffle=True)),
    "workers": lambda: DataLoader(ROWS, batch_size=4, shuffle=True, num_workers=2),
    "a stream with workers": lambda: DataLoader(SplitAmongWorkers(), batch_size=6, num_workers=2),
    "a sampler with too low a length": lambda: DataLoader(ROWS, batch_sampler=Underestimate([i] for i in range(37))),
    "any iterable": Batches,
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.quick_cases(3)
def test_every_row_once_an_epoch(two, zoo, name):
    seen = two.run(watch(zoo, LOADERS[name], epochs=2))
    assert all_rows(seen) == sorted(2 * list(range(37)))
    assert all(seen)


def test_a_batch_sampler_keeps_its_batches(two, zoo):
    plan = [[5, 1], [7], [2, 3, 4], [0, 6]]
    assert two.run(watch(zoo, lambda: DataLoader(ROWS, batch_sampler=plan))) == [plan[0::2], plan[1::2]]


def test_drop_last_drops_what_one_process_would(two, zoo):
    assert all_rows(two.run(watch(zoo, lambda: DataLoader(ROWS, batch_size=4, drop_last=True)))) == list(range(32))


def test_a_seeded_shuffle_is_that_of_a_plain_loop(ranks, zoo):
    def loader(size=6 // ranks.size):
        torch.manual_seed(5)
        return DataLoader(numbered(24), batch_size=size, shuffle=True, collate_fn=list)

    plain = loader(6)
    expected = [[row.label for row in batch] for _ in range(2) for batch in plain]
    assert [list(itertools.chain(*step)) for step in zip(*ranks.run(watch(zoo, loader, epochs=2)))] == expected


def test_a_distributed_sampler_shuffles_anew_each_epoch(two, zoo):
    first, _ = two.run(watch(zoo, lambda: DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 2, rank())), epochs=2))
    assert first[:5] != first[5:]


def test_an_endless_stream_goes_on_from_epoch_to_epoch(two, zoo):
    seen = two.run(watch(zoo, lambda: DataLoader(Endless(), batch_size=4), steps_per_epoch=3, epochs=2))
    assert [len(batches) for batches in seen] == [6, 6]
    assert all_rows(seen) == list(range(48))


def test_a_generator_that_runs_out_ends_training_and_keeps_the_model(model, tmp_path):
    spy = Spy(model)
    with logged() as messages:
        batches = (ROWS[start : start + 4] for start in (0, 4))
        model.fit([(batches, spy)], steps_per_epoch=5, output_path=tmp_path, **SGD)
    assert len(spy.seen) == 2
    assert "ran out" in messages[-1]
    assert (tmp_path / "model.safetensors").exists()


def test_no_duplicates_holds_across_ranks(two, zoo):
    def loader():
        return D.NoDuplicatesDataLoader([InputExample(texts=ROWS[i % 9].texts, label=i % 9) for i in range(36)], 4)

    steps = list(zip(*two.run(watch(zoo, loader))))
    assert [len({*first, *second}) for first, second in steps] == [8] * 4


def test_no_duplicates_with_too_few_distinct_rows_is_refused(two, zoo):
    for error in two.errors(watch(zoo, lambda: D.NoDuplicatesDataLoader(ROWS[:5] * 4, 4))):
        assert "too few distinct rows" in str(error)


def parallel_sentences(model, size):
    data = D.ParallelSentencesDataset(model, type(model)(model.transformers_model.config.name_or_path))
    data.add_dataset([[text] for text in models.texts(24)], weight=10, max_sentence_length=None)
    data.get_embeddings = lambda texts, teacher=data.get_embeddings: [-vector for vector in teacher(texts)]
    return DataLoader(data, batch_size=size, shuffle=True), L.MSELoss(model)


def noise(text):
    return " ".join(word for word in text.split() if np.random.rand() > 0.4)


UPSTREAM = {
    "SentenceLabelDataset": lambda model, size: (
        DataLoader(D.SentenceLabelDataset(models.examples(32, 1, lambda row: row % 4)), batch_size=size),
        L.BatchAllTripletLoss(model),
    ),
    "ParallelSentencesDataset": parallel_sentences,
    "DenoisingAutoEncoderDataset": lambda model, size: (
        DataLoader(D.DenoisingAutoEncoderDataset(models.texts(20), noise), batch_size=size, shuffle=True),
        L.DenoisingAutoEncoderLoss(model),
    ),
    "NoDuplicatesDataLoader": lambda model, size: (
        D.NoDuplicatesDataLoader(list(ROWS), size),
        L.MultipleNegativesRankingLoss(model),
    ),
    "ContrastiveTensionDataLoader": lambda model, size: (
        L.ContrastiveTensionDataLoader(models.texts(40), size, pos_neg_ratio=4),
        L.ContrastiveTensionLoss(model),
    ),
}


@pytest.mark.parametrize("name", UPSTREAM)
@pytest.mark.quick_cases(2)
def test_upstreams_data_classes_give_the_weights_of_one_process(two, zoo, name):
    def train(size):
        model = models.load(zoo)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(rank())
        model.fit([UPSTREAM[name](model, size)], epochs=2, **{**SGD, "max_grad_norm": 1})
        return weights(model)

    assert_same_training(two.run(lambda: train(4)), (weights(models.load(zoo)), train(8)))


def test_noise_is_fresh_in_each_epoch_and_drawn_lazily(model):
    events = []

    def recorded_noise(text):
        noisy = noise(text)
        events.append(noisy)
        return noisy

    data = D.DenoisingAutoEncoderDataset(models.texts(8), recorded_noise)
    spy = Spy(model)
    spy.register_forward_hook(lambda *_: events.append(None))
    model.fit([(DataLoader(data, batch_size=4), spy)], epochs=2, **SGD)
    assert [index for index, event in enumerate(events) if event is None] == [4, 9, 14, 19]
    assert events[:10] != events[10:]


def test_the_users_loader_is_left_as_it_was(model):
    loaders = [DataLoader(ROWS, batch_size=16), Batches()]
    before = [dict(vars(loader)) for loader in loaders]
    model.fit([(loader, Spy(model)) for loader in loaders], **SGD)
    assert [vars(loader) for loader in loaders] == before
