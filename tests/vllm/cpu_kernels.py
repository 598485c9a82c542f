"""Plain torch in place of the CPU kernels that vLLM's CUDA wheel lacks. Importing this module installs them.

The scheduler, the model runner, the sampler and the models stay those that GPU users get. Triton interprets the rest.
"""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention, silu
from vllm import ModelRegistry, _cpu_ops
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe_method
from vllm.model_executor.models import gemma4_mm, qwen2_5_omni_thinker, qwen3_omni_moe_thinker, smolvlm
from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import cpu_worker


class CountingWorker(cpu_worker.CPUWorker):
    """Counts forward passes and encoded items."""

    step_count = encoded_count = 0

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        model = self.model_runner.model
        embed_multimodal = model.embed_multimodal

        def count_items(**inputs):
            embeddings = embed_multimodal(**inputs)
            self.encoded_count += len(embeddings)
            return embeddings

        model.embed_multimodal = count_items

    def execute_model(self, scheduler_output, *args, **kwargs):
        self.step_count += scheduler_output.total_num_scheduled_tokens > 0
        return super().execute_model(scheduler_output, *args, **kwargs)

    def pop_counts(self):
        counts = self.step_count, self.encoded_count
        self.step_count = self.encoded_count = 0
        return counts


def write_kv_cache(key, value, key_cache, value_cache, slots, *_, **__):
    (rows,) = (slots >= 0).nonzero(as_tuple=True)
    block_size = key_cache.shape[2]
    for cache, states in ((key_cache, key), (value_cache, value)):
        cache[slots[rows] // block_size, :, slots[rows] % block_size] = states[rows]


def compute_attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    assert options["causal"] and not options["softcap"]
    offsets, block_size, window = query_start_loc.tolist(), key_cache.shape[2], options["sliding_window"]
    for row, seq_len in enumerate(seq_lens.tolist()):
        start, end = offsets[row : row + 2]
        query_positions = torch.arange(seq_len - (end - start), seq_len)[:, None]
        key_positions = torch.arange(0 if window < 0 else max(0, int(query_positions[0]) - window + 1), seq_len)
        blocks = block_table[row, key_positions // block_size].long()
        keys, values = (
            cache[blocks, :, key_positions % block_size].transpose(0, 1) for cache in (key_cache, value_cache)
        )
        distances = query_positions - key_positions
        mask = (distances >= 0) & (distances < (seq_len if window < 0 else window))
        queries = query[start:end].transpose(0, 1)
        attended = scaled_dot_product_attention(queries, keys, values, mask, scale=options["scale"], enable_gqa=True)
        output[start:end] = attended.transpose(0, 1)


def run_experts(block, hidden):
    experts = next(module for module in block.modules() if hasattr(module, "w13_weight"))
    weights, indices = (hidden @ block.gate.weight.T).softmax(-1).topk(experts.top_k)
    if experts.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    gate, up = torch.einsum("th,tkih->tki", hidden, experts.w13_weight[indices]).chunk(2, -1)
    return torch.einsum("tk,tki,tkhi->th", weights, silu(gate) * up, experts.w2_weight[indices])


def update_config(config, update=CpuPlatform.check_and_update_config):
    """The CPU platform turns async scheduling off, and spawns a process for each worker, which is slow."""
    scheduler, parallel = config.scheduler_config, config.parallel_config
    settings = scheduler.async_scheduling, parallel.distributed_executor_backend
    update(config)
    scheduler.async_scheduling, parallel.distributed_executor_backend = settings
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


_cpu_ops.cpu_attn_reshape_and_cache = write_kv_cache
_cpu_ops.cpu_attention_with_kv_cache = compute_attention
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
torch.ops._C.init_cpu_memory_env = lambda nodes: None
cpu_worker.get_worker_memory_nodes = lambda assigned_nodes: [0]  # Data-parallel ranks share one NUMA node.
moe_method.select_unquantized_moe_backend = lambda moe_config: (moe_method.UnquantizedMoeBackend.OOT, None)
moe_method.UnquantizedFusedMoEMethod.is_monolithic = False
Qwen3MoeSparseMoeBlock.forward = run_experts
CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [16, 32, 64])
CpuPlatform.check_and_update_config = staticmethod(update_config)
for model_class in (  # vLLM would inspect each in a process of its own, and import it again in each engine.
    gemma4_mm.Gemma4ForConditionalGeneration,
    qwen2_5_omni_thinker.Qwen2_5OmniThinkerForConditionalGeneration,
    qwen3_omni_moe_thinker.Qwen3OmniMoeThinkerForConditionalGeneration,
    smolvlm.SmolVLMForConditionalGeneration,
):
    ModelRegistry.register_model(model_class.__name__, model_class)
