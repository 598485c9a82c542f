import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnisteer.bench.batches import get_omissions, make_batches
from omnisteer.bench.samples import Part, Sample
from omnisteer.bench.sources import load_samples, save_suite


def sample(name, *parts, task="both", answer=0):
    return Sample(str(name), task, parts, "Which?", "g", options=("x", "y"), answer=answer)


def test_only_what_a_sample_holds_is_left_out():
    image, audio, film = Part("image", "a"), Part("audio", "b"), Part("video", "c", soundtrack=True)
    everything = ("no_vision", "no_audio", "both_removed")
    assert get_omissions(sample(0, image, audio)) == get_omissions(sample(0, film)) == everything
    assert get_omissions(sample(0, Part("video", "c"))) == ("no_vision",)
    assert get_omissions(sample(0, image, audio, answer=None)) == ()


@pytest.mark.parametrize("task", ["see", "hear", "agree"])
def test_only_builtin_single_modality_tasks_have_no_omissions(task, tmp_path):
    builtin = load_samples("bundled", tasks={task: 2})
    stored = load_samples(save_suite(builtin, tmp_path / "stored"))
    assert not any(map(get_omissions, builtin.samples + stored.samples))
    image, audio = (part.value for part in builtin.samples[0].parts[:2])
    (tmp_path / "table.csv").write_text(
        f"id,group,task,question,image,audio,options,answer\n{task}-0000,{task}-0000,{task},Q?,{image},{audio},x|y,A\n"
    )
    (user_sample,) = load_samples(tmp_path / "table.csv").samples
    assert get_omissions(user_sample) == ("no_vision", "no_audio", "both_removed")


def test_samples_that_share_an_image_share_a_batch():
    samples = [sample(n, Part("audio", f"clip{n}"), Part("image", f"picture{n % 3}")) for n in range(12)]
    assert [len({each.parts[1] for each in batch}) for batch in make_batches(samples, 4)] == [1, 1, 1]


def test_the_questions_on_one_video_share_a_batch_if_they_fit():
    videos = [Part("video", name) for name in "abcab" * 3 + "d" * 8]
    batches = make_batches([sample(index, video) for index, video in enumerate(videos)], 7)
    assert ["".join(one.parts[0].value for one in batch) for batch in batches] == [
        "a" * 6,
        "b" * 6,
        "ccc",
        "d" * 7,
        "d",
    ]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from([0, None])), max_size=40), st.integers(1, 9))
def test_batches_hold_each_sample_once_wherever_the_files_lie(drawn, size):
    def build_batches(path):
        return make_batches(
            [sample(n, Part("image", path(i)), answer=answer) for n, (i, answer) in enumerate(drawn)], size
        )

    here, moved = (
        [[each.id for each in batch] for batch in build_batches(path)] for path in (str, lambda i: str(9 - i))
    )
    assert here == moved
    assert sorted(int(name) for batch in here for name in batch) == list(range(len(drawn)))
    assert all(len(batch) <= size and len(set(map(get_omissions, batch))) == 1 for batch in build_batches(str))
