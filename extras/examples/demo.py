"""Rollouts from SmolLM2, a little training, and rollouts from the new weights. No restart."""

import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from rollout_client import RolloutClient, spawn_worker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Name a fruit."}]

logging.disable_progress_bar()
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def logprobs_of(prompt, completion):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def show(client, weights):
    result = client.generate(
        [QUESTION], weights_dir=weights, n_samples_per_prompt=3, max_tokens=20, seed=0
    )
    source, prompt = result.provenance[0], result.prompt_token_ids[0]
    print(f"\n{result.weights_id}, loaded by {source.engine} in process {source.engine_pid}")
    for ids, logprobs, text in zip(
        result.completions[0], result.logprobs[0], result.texts[0], strict=True
    ):
        gap = (logprobs_of(prompt, ids).detach() - torch.tensor(logprobs)).abs().max()
        print(f"  logprob {sum(logprobs):6.2f} (within {gap:.0e} of the trainer's)  {text!r}")
    return prompt


with tempfile.TemporaryDirectory() as run, spawn_worker(f"{run}/spool", dtype="float32"):
    client = RolloutClient(f"{run}/spool")
    prompt = show(client, MODEL)

    print("\nTraining towards 'Mango!' ...")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        (-logprobs_of(prompt, tokenizer.encode("Mango!<|im_end|>")).mean()).backward()
        optimizer.step()
    model.save_pretrained(f"{run}/step-3")
    tokenizer.save_pretrained(f"{run}/step-3")
    show(client, f"{run}/step-3")
