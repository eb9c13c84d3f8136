"""Trains four checkpointed layers of Qwen3-30B-A3B on a GPU that it all but fills."""

import json
import time

import torch
import transformers

SPARE_BYTES, STEPS = 3 << 29, 30

config = transformers.Qwen3MoeConfig(
    vocab_size=4096,
    hidden_size=2048,
    num_hidden_layers=4,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)
# A little more than stock needs.
JOB_BYTES = 24 << 30

torch.manual_seed(0)
ballast = torch.empty(
    torch.cuda.mem_get_info()[0] - JOB_BYTES - SPARE_BYTES, dtype=torch.uint8, device="cuda"
)
# PyTorch's allocator keeps this, as it keeps a job's peak, and serves the training from it.
torch.empty(JOB_BYTES, dtype=torch.uint8, device="cuda")
torch.cuda.reset_peak_memory_stats()
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.gradient_checkpointing_enable()
model.train()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
ids = torch.randint(config.vocab_size, (4, 4096), device="cuda")

losses, seconds, free = [], [], []
for _ in range(STEPS):
    started = time.monotonic()
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(round(loss.item(), 4))
    seconds.append(round(time.monotonic() - started, 3))
    free.append(torch.cuda.mem_get_info()[0])
peak = torch.cuda.max_memory_allocated() - ballast.numel()
print(json.dumps({"losses": losses, "seconds": seconds, "least_free": min(free), "peak": peak}))
