"""These tests run vLLM's real engine on a CPU, on loopback. They are skipped where vLLM is not installed."""

import functools
import os
from importlib.util import find_spec

import pytest

from tests import tiny

if find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    # Without the first four, vLLM sends usage statistics and opens a socket towards a public address.
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    os.environ |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")


@pytest.fixture(scope="session")
def save_checkpoint(tmp_path_factory):
    """Maps a tiny family to the directory of its checkpoint."""

    @functools.cache
    def save(family):
        fixture = tiny.build_uncached(family)
        config = getattr(fixture.model.config, "thinker_config", fixture.model.config)
        # vLLM relies on these traits of the published configs, which transformers' defaults lack.
        if family == "gemma4":
            config.vision_config.default_output_length = 70
            config.text_config.pad_token_id = 0
        elif family == "qwen3_omni_moe_top":
            config.vision_config.update({"image_size": 96, "apply_vit_abs_pos_embed": True})
            config.text_config.rope_parameters["mrope_interleaved"] = True
        return fixture.save(tmp_path_factory.mktemp(family))

    return save
