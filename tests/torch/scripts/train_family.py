"""For torchrun: trains a small random model of a family, on a device, and prints its losses."""

import json
import os
import sys

import torch
import torch.distributed as dist
import transformers

family, device = sys.argv[1:]
scale = 8 if device == "cuda" else 1
sizes = {"vocab_size": 256, "hidden_size": 128 * scale, "intermediate_size": 256 * scale}
sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
if family == "gemma3":
    config = transformers.Gemma3TextConfig(head_dim=32 * scale, **sizes)
else:
    config = transformers.DeepseekV3Config(
        first_k_dense_replace=1,
        n_routed_experts=16,
        num_experts_per_tok=4,
        n_group=4,
        topk_group=2,
        moe_intermediate_size=32 * scale,
        q_lora_rank=48 * scale,
        kv_lora_rank=32 * scale,
        **sizes,
    )

# gloo, so that the ranks can share one GPU.
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo")
torch.manual_seed(0)
dtype = torch.bfloat16 if device == "cuda" else torch.float32
model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
torch.manual_seed(dist.get_rank())
ids = torch.randint(config.vocab_size, (4, 16 * scale), device=device)

losses = []
for _ in range(6):
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
if dist.get_rank() == 0:
    print(json.dumps(losses))
dist.destroy_process_group()
