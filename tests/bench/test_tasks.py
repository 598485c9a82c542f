import re
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnisteer.bench.tasks import INSTRUCTIONS, ORDERS, Recipe, build_tasks
from omnisteer.bench.tasks.pools import FORMS, Asset
from omnisteer.errors import OmnisteerError
from omnisteer.modalities import LABELED_INPUTS

BIAS_TASKS = ("conflict", "both", "agree", "hear", "see", "dissent", "pair")
LABELS = ["cat", "cow", "dog", "frog", "pig", "sheep", "horse", "duck", "owl", "lion"]


def create_assets(labels=6, files=4, forms=FORMS, domain="animal"):
    """Each path holds its file's domain, label and form."""
    names = [(label, form, number) for label in LABELS[:labels] for form in forms for number in range(files)]
    return [Asset(path := f"{domain}/{label}/{form}/{n}", domain, label, form, path) for label, form, n in names]


def build_samples(material, seed=0, **recipe):
    return build_tasks(material, Recipe(**{"tasks": BIAS_TASKS[:5], **recipe}), seed)[0]


def group_samples(samples):
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    return list(groups.values())


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(3, 10), st.integers(1, 4), st.integers(0, 99))
def test_labels_tags_and_answers_match_the_parts(labels, files, seed):
    samples = build_samples(create_assets(labels, files), seed, tasks=BIAS_TASKS)
    assert {sample.task for sample in samples} == set(BIAS_TASKS)
    assert len({sample.id for sample in samples}) == len({(s.task, s.parts) for s in samples}) == len(samples)
    for sample in samples:
        assert sorted(part.kind for part in sample.parts) == sorted(sample.labels)
        for part in sample.parts:
            assert re.search(rf"\b{sample.labels[part.kind]}\b", part.value)
            if part.kind != "text":
                assert sample.tags[f"{part.kind}_form"] == (FORMS[part.value.split("/")[2]],)
        image, audio = sample.labels.get("image"), sample.labels.get("audio")
        right = {"both": f"{image} and {audio}", "agree": image, "hear": audio, "see": image}
        if sample.task in right:
            assert sample.options[sample.answer] == right[sample.task]
            assert len(set(sample.options)) == len(sample.options)
        if sample.task in ("hear", "see"):
            assert {image, audio} <= set(sample.options)
        if sample.task != "both":
            assert len(set(sample.labels.values())) == {"conflict": 3, "agree": 1}.get(sample.task, 2)


def test_the_four_conditions_of_a_triple_share_their_assets():
    groups = group_samples(build_samples(create_assets(), tasks=["conflict"], orders=["image-audio-text"]))
    assert len(groups) == 16
    for group in groups:
        assert len({sample.tags["condition"] for sample in group}) == 4
        assert [len({sample.parts[index] for sample in group}) for index in range(3)] == [2, 2, 1]
        assert not re.search("image|picture|audio|sound|text|see|hear|disagree", group[0].question)


def test_each_label_takes_each_modality_equally_often():
    groups = group_samples(build_samples(create_assets(), tasks={"conflict": 4 * 60}))
    for modality in LABELED_INPUTS:
        assert set(Counter(group[0].labels[modality] for group in groups).values()) == {10}


@pytest.mark.parametrize("labels", [3, 4, 8])
def test_one_modality_gives_chance_accuracy_on_both(labels):
    samples = build_samples(create_assets(labels, files=20), tasks={"both": 800})
    assert set(Counter(sample.answer for sample in samples).values()) == {200}
    for index, modality in enumerate(("image", "audio")):
        # The best rule that knows one label and the set of options, fitted to these very samples.
        cases = defaultdict(Counter)
        for sample in samples:
            fitting = [option for option in sample.options if option.split(" and ")[index] == sample.labels[modality]]
            assert len(fitting) == 2
            repeats = [len(set(option.split(" and "))) == 1 for option in fitting]
            cases[any(repeats)][
                sorted(fitting, key=lambda o: (len(set(o.split())), o)).index(sample.options[sample.answer])
            ] += 1
        assert sum(max(case.values()) for case in cases.values()) / 800 < 0.55


def test_hear_and_see_ask_about_the_same_inputs():
    samples = build_samples(create_assets(), tasks=["hear", "see"])
    assert [sample.parts for sample in samples[:12]] == [sample.parts for sample in samples[12:]]


def test_dissenters_and_pairs_come_equally_often():
    samples = build_samples(create_assets(), tasks=["dissent", "pair"])
    assert Counter(s.tags["dissenter"][0] for s in samples[:24]) == dict.fromkeys(LABELED_INPUTS, 8)
    assert Counter(s.tags["pair"][0] for s in samples[24:]) == {"image-audio": 8, "image-text": 8, "audio-text": 8}
    assert all(list(s.labels.values()).count(s.labels[s.tags["dissenter"][0]]) == 1 for s in samples[:24])


def test_orders_and_instructions_vary_one_triple():
    samples = build_samples(create_assets(), tasks={"conflict": 4}, orders=ORDERS, instructions=tuple(INSTRUCTIONS))
    assert len(samples) == len({sample.id for sample in samples}) == 4 * 6 * len(INSTRUCTIONS)
    assert len(group_samples(samples)) == 1
    for sample in samples:
        assert "-".join(part.kind for part in sample.parts) == sample.tags["order"][0]
        assert sample.long_reply == ("one word" not in sample.question)
    assert all(sample.long_reply for sample in samples if sample.tags["instruction"] == ("list",))


@pytest.mark.parametrize("domain_count", [1, 2, 3, 4])
def test_default_order_is_counterbalanced_across_groups(domain_count):
    material = [asset for index in range(domain_count) for asset in create_assets(domain=f"domain{index}")]
    samples, fixed = build_samples(material), build_samples(material, orders=["image-audio-text"])
    assert [(s.group, set(s.parts)) for s in samples] == [(s.group, set(s.parts)) for s in fixed]
    groups = group_samples(sample for sample in samples if sample.task == "conflict")
    assert all(len({sample.tags["order"] for sample in group}) == 1 for group in groups)
    assert all(("-".join(part.kind for part in group[0].parts),) == group[0].tags["order"] for group in groups)
    counts = Counter((index, part.kind) for group in groups for index, part in enumerate(group[0].parts))
    assert len(counts) == 9 and set(counts.values()) == {5, 6}
    last_inputs = {(group[0].tags["domain"], group[0].parts[-1].kind) for group in groups}
    assert len(last_inputs) >= 2 * domain_count, "order must not be confounded with domain"


def test_the_seed_alone_decides_and_tasks_do_not_affect_each_other():
    everything = build_samples(create_assets())
    assert everything == build_samples(create_assets()) != build_samples(create_assets(), seed=1)
    assert build_samples(create_assets(), tasks=["both"]) == [sample for sample in everything if sample.task == "both"]


def test_few_images_are_used_until_the_size_grows():
    material = [asset for domain in ("animal", "music", "emotion") for asset in create_assets(10, 10, domain=domain)]

    def count_images(samples):
        return len({part for sample in samples for part in sample.parts if part.kind == "image"})

    assert 40 < count_images(build_samples(material)) <= 60 < 150 < count_images(build_samples(material, size=4))
    assert len({sample.labels["image"] for sample in build_samples(material)}) == 10


def test_what_cannot_be_built_is_reported_and_never_padded():
    material = (
        create_assets(3, 1, ("image", "audio")) + create_assets(2, domain="music") + create_assets(4, 1, ("audio",))[3:]
    )
    samples, absent = build_tasks(material, Recipe(["conflict", "hear"]), 0)
    assert absent.keys() == {
        *("music", "animal: frog", "animal: propositional image", "animal: propositional audio", "conflict", "hear")
    }
    assert sum(sample.task == "hear" for sample in samples) == 6 and "only 6 different" in absent["hear"]


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ({"tasks": ["smell"]}, "Unknown task 'smell'"),
        ({"orders": ["image"]}, "Unknown order"),
        ({"instructions": []}, "No instruction"),
        ({"size": 0}, "size"),
        ({"size": float("nan")}, "size"),
        ({"tasks": {"both": 0}}, "count"),
        ({"size": 10_000}, "limit"),
    ],
)
def test_a_bad_recipe_is_refused(recipe, cause):
    with pytest.raises(OmnisteerError, match=cause):
        Recipe(**recipe)
