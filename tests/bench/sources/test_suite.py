import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources import load_samples
from omnisteer.errors import OmnisteerError
from tests.labelled_media import write_file, write_media_directory

SAMPLE = Sample("1", "choice", (Part("text", "A dog."),), "Which?", "1", options=("dog", "cat"), answer=0)


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return load_samples(
        write_media_directory(tmp_path_factory.mktemp("media")), tasks=["conflict", "both", "agree", "hear", "see"]
    )


def test_limits_are_nested_and_keep_complete_groups_and_every_task(suite):
    sizes, earlier = Counter(sample.group for sample in suite.samples), set()
    for limit in range(1, len(suite.samples) + 2):
        retained = load_samples(suite, limit=limit).samples
        assert limit - 4 < len(retained) <= limit and earlier <= (earlier := {sample.id for sample in retained})
        if limit >= 4:
            assert all(sizes[group] == size for group, size in Counter(sample.group for sample in retained).items())
        if limit >= 8:
            assert len({sample.task for sample in retained}) == 5
    half = Counter(sample.task for sample in load_samples(suite, limit=66).samples)
    assert half == {"conflict": 32, "both": 16, "agree": 6, "hear": 6, "see": 6}


def test_copies_of_one_file_stay_on_one_side(tmp_path):
    paths = [write_file(tmp_path / f"{n}.png", f"content {n // 2}") for n in range(12)]
    samples = [replace(SAMPLE, id=path.stem, group=path.stem, parts=(Part("image", str(path)),)) for path in paths]
    halves = [frozenset(int(s.id) for s in load_samples(samples).split(seed)[0].samples) for seed in range(5)]
    assert all(len(half) == 6 and len({n // 2 for n in half}) == 3 for half in halves) and len(set(halves)) > 1
    with pytest.raises(OmnisteerError, match="cannot be split"):
        load_samples(samples[:2]).split(0)


def test_a_subset_has_its_own_fingerprint(suite):
    both = suite.subset(sample for sample in suite.samples if sample.task == "both")
    assert suite.fingerprint != both.fingerprint == load_samples(suite, tasks="both").fingerprint


def test_another_process_gets_the_same_suite_without_heavy_imports(suite):
    directory = suite.samples[0].parts[0].value.split("animal")[0]
    suite = load_samples(directory)
    code = (
        "import sys; from omnisteer.bench.sources import load_samples; suite = load_samples(sys.argv[1]);"
        "print(suite.split(3)[0].fingerprint, *{'torch', 'datasets', 'pyarrow', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", code, directory], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == suite.split(3)[0].fingerprint


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ([SAMPLE, SAMPLE], {}, "same id"),
        ([replace(SAMPLE, answer=2)], {}, "none of its options"),
        ([replace(SAMPLE, answer=None)], {}, "no answer"),
        ([replace(SAMPLE, options=(), answer=None)], {}, "cannot be scored"),
        ([replace(SAMPLE, parts=())], {}, "no evidence"),
        ([replace(SAMPLE, tags={"domain": "music"})], {}, "bare string"),
        ([replace(SAMPLE, parts=(Part("audio", "gone.wav"),))], {}, "Sample '1': .*gone.wav does not exist"),
        ([], {}, "no samples"),
        ({"train": []}, {}, "from a dict"),
        ("bundeld", {}, "does not exist. Pass 'bundled'"),
        ([SAMPLE], {"limit": 0}, "1 or more"),
        ([SAMPLE], {"tasks": ["both"]}, "no task 'both'"),
        ([SAMPLE], {"size": 2}, "Size cannot be set"),
    ],
)
def test_bad_requests_are_refused(data, options, cause):
    with pytest.raises(OmnisteerError, match=cause):
        load_samples(data, **options)
