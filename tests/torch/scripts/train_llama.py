"""Trains a small Llama on a device and generates with it, knowing nothing of ovd."""

import json
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
model = LlamaForCausalLM(config).to(sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
tokens = torch.randint(3, 64, (2, 16)).to(model.device)

losses = []
for _ in range(20):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

generated = model.eval().generate(tokens[:1, :4], max_new_tokens=8, do_sample=False)
print(json.dumps({"losses": losses, "generated": generated.tolist()}))
