"""No row is lost, and the number of processes does not show, whatever forms the batches."""

import itertools
import random
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
from accelerate import DataLoaderConfiguration
from sentence_transformers import InputExample
from sentence_transformers.base.sampler import GroupByLabelBatchSampler, NoDuplicatesBatchSampler
from sentence_transformers.sentence_transformer import datasets as D
from sentence_transformers.sentence_transformer import losses as L
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler

from ..support import models, reference
from ..support.ranks import logged, rank
from ..support.reference import SGD, assert_same_training, batches, loss_value, weights
from ..support.spy import Spy, all_rows, numbered, watch
from ..training.fit.test_fit import accelerator

ROWS = numbered(48)
SHARED = [
    InputExample(texts=[row.texts[0], "bap" if row.label < 12 else row.texts[1]], label=row.label) for row in ROWS
]


def steps_of(seen_by_rank):
    return [sorted(itertools.chain(*step)) for step in itertools.zip_longest(*seen_by_rank, fillvalue=[])]


def no_duplicates(size):
    table = datasets.Dataset.from_dict(dict(zip("ab", zip(*(row.texts for row in SHARED)))))
    return DataLoader(SHARED, batch_sampler=NoDuplicatesBatchSampler(table, size, False, generator=torch.Generator()))


@pytest.mark.parametrize("group", ["one", "two"])
@pytest.mark.quick_cases(1)
def test_a_sampler_with_more_batches_than_its_length_gives_a_step_for_each(request, zoo, group):
    ranks = request.getfixturevalue(group)
    plain = no_duplicates(8).batch_sampler
    plan = []
    for epoch in range(2):
        plain.set_epoch(epoch)
        plan += [[SHARED[index] for index in batch] for batch in plain]
    assert len(plan) >= 24 > 2 * len(plain)

    def train():
        model = models.load(zoo)
        model.fit([(no_duplicates(8 // ranks.size), L.MultipleNegativesRankingLoss(model))], epochs=2, **SGD)
        return weights(model)

    model = models.load(zoo)
    assert_same_training(ranks.run(train), reference.train(model, L.MultipleNegativesRankingLoss(model), plan))


@pytest.mark.parametrize("step", [5, 8, 12, 20])
@pytest.mark.quick_cases(1)
def test_such_a_run_resumes_exactly_also_on_another_number_of_processes(two, zoo, tmp_path, step):
    def train(size, **options):
        model = models.load(zoo)
        schedule = {"scheduler": "warmuplinear", "warmup_steps": 1, "epochs": 2}
        model.fit(
            [(no_duplicates(size), L.CosineSimilarityLoss(model))], **{**SGD, **schedule, "max_grad_norm": 1}, **options
        )
        return weights(model)

    whole = train(8, checkpoint_path=tmp_path, checkpoint_save_steps=step)
    resume = {"resume_from_checkpoint": tmp_path / f"checkpoint-{step}"}
    assert torch.equal(train(8, **resume), whole)
    assert_same_training(two.run(lambda: train(4, **resume)), (weights(models.load(zoo)), whole))


class OneOfEachClass:
    def __init__(self, batch_size):
        self.batch_size = batch_size
        self.draws = random.Random(0)

    def __len__(self):
        return 48 // self.batch_size

    def __iter__(self):
        for number in range(len(self)):
            yield [12 * (number % 4) + kind for kind in self.draws.sample(range(12), self.batch_size)]


class OneOfEachClassAsArrays(OneOfEachClass):
    def __iter__(self):
        return (np.array(batch) for batch in super().__iter__())


def by_label(size):
    table = datasets.Dataset.from_dict({"label": [row.label % 4 for row in ROWS]})
    return GroupByLabelBatchSampler(table, size, False, ["label"], torch.Generator())


@pytest.mark.parametrize("make", [OneOfEachClass, OneOfEachClassAsArrays, by_label])
def test_a_samplers_promise_holds_for_the_global_batch(two, zoo, make):
    seen = two.run(watch(zoo, lambda: DataLoader(ROWS, batch_sampler=make(4))))
    assert steps_of(seen) == [sorted(batch) for batch in make(8)]


class PlannedAlready(OneOfEachClass):
    def __iter__(self):
        return iter(batches(list(range(48)), 4))


def test_a_sampler_that_does_not_follow_its_batch_size_has_its_batches_joined(two, zoo):
    seen = two.run(watch(zoo, lambda: DataLoader(ROWS, batch_sampler=PlannedAlready(4))))
    assert steps_of(seen) == batches(list(range(48)), 8)


class RoundsDown:
    """It defines no collate_fn, and its length leaves out the last batch."""

    def __len__(self):
        return 48 // 7

    def __iter__(self):
        return map(self.collate_fn, batches(ROWS, 7))


def test_a_loader_class_gets_a_collate_fn_and_its_last_batch_counts(ranks, zoo):
    assert all_rows(ranks.run(watch(zoo, RoundsDown, epochs=2))) == sorted(2 * list(range(48)))


class NeverEnds(RoundsDown):
    def __init__(self):
        self.stream = itertools.cycle(batches(ROWS, 4))

    def __iter__(self):
        return self.stream


def test_a_loader_that_never_ends_is_taken_at_its_length_and_loses_no_batch(zoo, tmp_path):
    with logged() as messages:
        seen = watch(zoo, NeverEnds, epochs=2, checkpoint_path=tmp_path, checkpoint_save_steps=1)()
    assert seen == batches(list(range(48)), 4)
    assert ["far beyond its length" in message for message in messages] == [True]
    for step in (6, 7):
        assert watch(zoo, NeverEnds, epochs=2, resume_from_checkpoint=tmp_path / f"checkpoint-{step}")() == seen[step:]


class EndlessSampler(OneOfEachClass):
    def __iter__(self):
        return ([number] for number in itertools.count())


def test_an_endless_batch_sampler_does_not_load_the_whole_data_set(zoo):
    rows = mock.MagicMock(spec=["__len__", "__getitem__"])
    rows.__len__.return_value = 100_000
    rows.__getitem__.return_value = ROWS[0]
    assert len(watch(zoo, lambda: DataLoader(rows, batch_sampler=EndlessSampler(12)))()) == 4
    assert rows.__getitem__.call_count < 10


class Curriculum(OneOfEachClass):
    start = 0

    def __iter__(self):
        yield from batches(list(range(self.start, self.start + 16)), self.batch_size)
        self.start += 16

    def __len__(self):
        return 16 // self.batch_size


def test_a_samplers_own_state_and_a_callbacks_changes_to_it_count(two, zoo):
    def train():
        sampler = Curriculum(4)
        loader = DataLoader(ROWS, batch_sampler=sampler)
        options = {
            "evaluator": lambda *_, **__: 0,
            "callback": lambda *_: setattr(sampler, "start", sampler.start // 2),
        }
        return watch(zoo, lambda: loader, epochs=2, **options)() + watch(zoo, lambda: loader)(), sampler.batch_size

    seen, sizes = zip(*two.run(train))
    assert [step[0] for step in steps_of(seen)] == [0, 8, 8, 16, 12, 20]
    assert sizes == (4, 4)


def test_a_loader_may_mix_batches_of_pairs_with_batches_of_triplets(two, zoo):
    pairs = models.examples(3)
    triplets = models.examples(5, 3, seed=1)

    def train():
        model = models.load(zoo)
        model.fit([([pairs, triplets], L.MultipleNegativesRankingLoss(model))], **SGD)
        return weights(model)

    model = models.load(zoo)
    loss = L.MultipleNegativesRankingLoss(model)
    step = [lambda: 3 / 8 * loss_value(model, loss, pairs) + 5 / 8 * loss_value(model, loss, triplets)]
    assert_same_training(two.run(train), reference.descend([model], step))


class Held(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Streamed(IterableDataset):
    def __init__(self, own):
        self.own = own

    def __iter__(self):
        return (ROWS[index] for index in self.own())


DIVIDED = {
    "Subset": lambda own: DataLoader(Subset(ROWS, own()), 4, shuffle=True),
    "SubsetRandomSampler": lambda own: DataLoader(ROWS, 4, sampler=SubsetRandomSampler(own())),
    "a data set class": lambda own: DataLoader(Held([ROWS[index] for index in own()]), 4, shuffle=True),
    "a list that differs late": lambda own: DataLoader(4 * ROWS + [ROWS[index] for index in own()], 4),
    "a stream": lambda own: DataLoader(Streamed(own), 4),
    "a batch sampler": lambda own: DataLoader(ROWS, batch_sampler=batches(list(own()), 4)),
    "NoDuplicatesDataLoader": lambda own: D.NoDuplicatesDataLoader([ROWS[index] for index in own()], 4),
    "SentenceLabelDataset": lambda own: DataLoader(
        D.SentenceLabelDataset([InputExample(texts=ROWS[index].texts, label=index % 6) for index in own()]), 4
    ),
    "a generator": lambda own: iter(batches([ROWS[index] for index in own()], 4)),
}


@pytest.mark.parametrize("divided", [True, False])
@pytest.mark.parametrize("name", DIVIDED)
@pytest.mark.quick_cases(5)
def test_data_that_the_ranks_divided_themselves_is_refused(two, zoo, name, divided):
    def own_rows():
        return range(rank() if divided else 0, 48, 2)

    def train():
        torch.seed()
        with logged() as messages:
            watch(zoo, lambda: DIVIDED[name](own_rows), steps_per_epoch=2)()
        return sum("loader.sharded = True" in message for message in messages)

    if divided and name != "a list that differs late":  # of which the main process has every row
        assert all("loader.sharded = True" in str(error) for error in two.errors(train))
    else:
        assert two.run(train) == [1 if divided else 0, 0]


SPLIT = {
    "a list": lambda made: DataLoader(ROWS, 6),
    "prepared": lambda made: made.prepare(DataLoader(ROWS, 6)),
    "a prepared stream": lambda made: made.prepare(DataLoader(Streamed(lambda: range(48)), 6)),
    "a batch sampler": lambda made: DataLoader(ROWS, batch_sampler=batches(list(range(48)), 6)),
}


@pytest.mark.parametrize("name", SPLIT)
def test_with_split_batches_the_loaders_batch_is_the_global_one(two, zoo, name):
    def train():
        model = models.load(zoo)
        spy = Spy(model)
        with accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True)) as made:
            model.fit([(SPLIT[name](made), spy)], accelerator=made, steps_per_epoch=8, **SGD)
        return spy.seen

    seen = two.run(train)
    assert steps_of(seen) == batches(list(range(48)), 6)
    assert {len(batch) for each in seen for batch in each} == {3}


RAGGED = models.examples(16, lambda row: 4 if row % 8 < 2 else 3)
READS_PADDING = {
    "ours, cached": (lambda model: L.InBatchPlusHardNegativesLoss(model, mini_batch_size=3), ROWS[:16]),
    "ours, ragged": (L.InBatchPlusHardNegativesLoss, RAGGED),
    "ours, ragged and cached": (lambda model: L.InBatchPlusHardNegativesLoss(model, mini_batch_size=3), RAGGED),
    "upstream's cached": (lambda model: L.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3), ROWS[:16]),
    "upstream's cached and gathered": (
        lambda model: L.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3, gather_across_devices=True),
        ROWS[:16],
    ),
    "mining": (lambda model: L.MinedTripletLoss(model, models.texts(12), samples=12, bank_steps=1), ROWS[:16]),
}


@pytest.mark.parametrize("own_tokens", [False, True])
def test_a_teacher_that_reads_its_padding_teaches_alike_on_any_number_of_processes(two, zoo, own_tokens):
    def train(size):
        student = models.load(zoo)
        teacher = models.load(zoo, "convbert")
        if own_tokens:
            teacher.tokenizer.add_tokens(["bapbap"])
        loss = L.LayerwiseDistillationLoss(student, teacher, hidden_weight=0)
        student.fit([(DataLoader(ROWS[:16], size), loss)], **SGD)
        return weights(student)

    assert_same_training(two.run(lambda: train(4)), (weights(models.load(zoo)), train(8)))


@pytest.mark.parametrize("name", READS_PADDING)
@pytest.mark.quick_cases(2)
def test_a_model_that_reads_its_padding_trains_alike_on_any_number_of_processes(two, zoo, name):
    def train(size, make_loss=READS_PADDING[name][0]):
        torch.manual_seed(0)
        model = models.load(zoo, "convbert")
        model.fit([(DataLoader(READS_PADDING[name][1], size), make_loss(model))], **SGD)
        return weights(model)

    expected = train(8, L.InBatchPlusHardNegativesLoss) if name == "ours, cached" else train(8)
    assert_same_training(two.run(lambda: train(4)), (weights(models.load(zoo, "convbert")), expected))
