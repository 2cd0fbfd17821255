"""One of two gloo ranks that publish a wrapped model. Prints what it saw."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rollout_client import RolloutClient
from tests.models import tiny, tokenizer

root, store, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
client, seen = RolloutClient(root), {}
model = tiny(0, "mixtral", tie_word_embeddings=True, num_local_experts=4, num_experts_per_tok=2)

replicated = torch.nn.parallel.DistributedDataParallel(model)
if rank == 0:
    seen["ddp"] = client.publish(replicated, tokenizer(), run="ddp").weights_id
    open(f"{root}/checkpoints/blocked", "w").close()
del replicated

for module in [*model.model.layers, model]:
    fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
try:
    client.publish(model, tokenizer(), run="blocked")
except OSError as error:
    seen["failure"] = str(error)
first = client.publish(model, tokenizer(), run="fsdp", delta=True)

ids = torch.tensor([[5, 6, 7]])
model(ids, labels=ids).loss.backward()  # training goes on unharmed
torch.optim.SGD(model.model.norm.parameters(), lr=0.1).step()
second = client.publish_in_background(model, tokenizer(), run="fsdp", delta=True)
model(ids, labels=ids).loss.backward()
for name, published in ("fsdp", first), ("background", second.result()):
    seen[name] = [published.version, published.kind, published.weights_id]
print(json.dumps(seen))
dist.destroy_process_group()
