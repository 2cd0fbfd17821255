"""vLLM with no spool, under the engine's Python. Reads calls in JSON, answers with seconds."""

import json
import os
import sys
import time


def generate(llm, prompts, samples, tokens, options=None):
    """At its leanest: flat logprobs, no text and no seed, unless `options` say otherwise."""
    from vllm import SamplingParams

    lean = {"ignore_eos": True, "logprobs": 0, "flat_logprobs": True, "detokenize": False}
    params = SamplingParams(n=samples, max_tokens=tokens, **lean | (options or {}))
    prompts = [{"type": "token", "prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    drawn = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    assert drawn == len(prompts) * samples * tokens


def reload(llm, folder, prompt):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.reset_prefix_cache()
    generate(llm, [prompt], 1, 1)


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to stdout
    from vllm import LLM

    llm = LLM(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        began = time.perf_counter()
        {"generate": generate, "reload": reload}[name](llm, *arguments)
        print(time.perf_counter() - began, file=answers)


if __name__ == "__main__":
    main()
