"""Real workers that try to be paid for work they did not do: `python -m prime_devnet.cheaters KIND start ...`."""

KINDS = {
    "wrong-model": "runs another model",
    "int4": "runs 4-bit weights",
    "fp8": "runs 8-bit floating-point weights",
    "int8": "runs 8-bit integer weights",
    "stale-policy": "runs the version before its lease's, where there is one",
    "wrong-prompt": "adds a sentence to the prompt",
    "prefill": "decodes with 4-bit weights, then makes honest proofs in one prefill",
    "int8-prefill": "decodes with 8-bit weights, then makes honest proofs in one prefill",
    "edit-answer": "changes one token of each completion, then makes honest proofs",
    "resample": "samples with a seed of its own",
    "temperature": "samples at 1.5 times the temperature",
    "truncate": "stops each completion halfway, then makes honest proofs",
    "replay": "does one assignment, then sends that work for every other",
    "garbage": "sends random tokens and well-formed random proofs",
    "forge-routes": "runs a mixture with fewer experts than it reports, or with others than its routers choose",
    "withhold": "works honestly, but drops the groups that pay less than its average",
    "sitter": "sits on its leases, and answers each expired one with one byte",
    "hold-back": "holds the groups that it dislikes until they are stale, then sends them in time",
    "forge-tool": "samples from a tool result of its own making",
    "edit-turn": "changes one token of each tool call, then makes honest proofs and goes on honestly",
    "abandon": "drops the turns that it dislikes, once it has done their group's first",
}
EPISODE_KINDS = {"forge-tool", "edit-turn", "abandon"}
