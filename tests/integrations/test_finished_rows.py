"""Rows that have finished leave the batch of `generate()`, and no token changes."""

import pytest
import torch

import omnisteer
from tests.engine.counters import count_work
from tests.tiny import build_uncached


@pytest.mark.parametrize(("family", "do_sample"), [("qwen2_5_omni", True), ("gemma4", False)])
def test_finished_rows_are_not_decoded(family, do_sample):
    tiny = build_uncached(family)
    counts, steered = count_work(tiny), omnisteer.wrap(tiny.model, "contrastive", processor=tiny.processor)
    inputs = omnisteer.prepare(tiny.processor, [tiny.conversation(seed) for seed in range(3)])

    def generate(**options):
        counts.clear()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return steered.generate(**inputs, max_new_tokens=8, do_sample=do_sample, **options)

    replies = generate()[:, -8:]
    end_ids = [int(replies[0, 1]), int(replies[2, 3])]
    expected = generate(eos_token_id=end_ids, return_dict_in_generate=True).sequences  # It keeps every row.
    all_row_count = counts["rows"]
    assert generate(eos_token_id=end_ids).equal(expected)
    is_end = torch.isin(expected[:, inputs["input_ids"].shape[1] : -1], torch.tensor(end_ids))
    assert counts["rows"] == 2 * (is_end.cumsum(1) == 0).sum() < all_row_count
