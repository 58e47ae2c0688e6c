// The API's codes in words. One that a later release adds is shown without its hyphens.

const spelt = (code) => code[0].toUpperCase() + code.slice(1).replaceAll("-", " ");

const REASONS = {
  late: "It came after its deadline",
  duplicate: "Its lease was already answered",
  "bad-signature": "A signature is wrong",
  "assignment-mismatch": "It does not match its lease",
  "payload-too-large": "Its file is too large",
  "bad-parquet": "Its file cannot be read",
  "bad-schema": "Its file has the wrong columns",
  "unknown-format": "Its file is of a later release",
  "group-size": "It has the wrong number of completions",
  "completion-length": "A completion is empty or too long",
  "token-range": "A token is outside the vocabulary",
  "end-of-sequence": "A completion stops in the wrong place",
  "proof-count": "It has the wrong number of proofs",
  "proof-length": "A proof has the wrong size",
  "proof-modulus": "A proof is malformed",
  "tool-spans": "It calls tools, and the run has none",
  "bad-routes": "Its list of experts is malformed",
  "toploc-mismatch": "The proofs do not fit this model and prompt",
  "sampling-mismatch": "The tokens do not fit this model and seed",
  "route-mismatch": "The experts are not those that this model chooses",
  unchecked: "No validator could check it",
  disputed: "The validators disagreed",
};
export const reason = (code) => REASONS[code] ?? spelt(code);

// These give a word and its tone.
const look = (looks) => (code) => looks[code] ?? [spelt(code), "plain"];

export const outcome = look({
  accept: ["Accepted", "good"],
  reject: ["Rejected", "warn"],
  fraud: ["Fraud", "bad"],
  null: ["Being checked", "plain"],
});

export const caseState = look({
  open: ["Open", "warn"],
  appealed: ["Appealed", "warn"],
  executed: ["Slashed", "bad"],
  upheld: ["Appeal lost", "bad"],
  overturned: ["Appeal won", "good"],
  dismissed: ["Dismissed", "good"],
});

export const stakeState = look({
  slashed: ["Slashed", "bad"],
  unbonding: ["Leaving", "plain"],
  withdrawn: ["Left", "plain"],
  null: ["Not staked", "plain"],
});

export const STOPPED = ["blocked", "stalled", "halted", "unknown"];
const RUN_TONES = { training: "good", finished: "plain", closed: "plain", ending: "plain" };
export const runState = ({ state, ready }) => [
  spelt(state),
  !ready || STOPPED.includes(state) ? "bad" : (RUN_TONES[state] ?? "warn"),
];

export const use = ({ use: code, step }) =>
  ({
    trained: `Trained on in step ${step}`,
    "no-signal": `Left out of step ${step}, as all its rewards were equal`,
    stale: `Too old for step ${step}`,
  })[code] ?? `${spelt(code)} in step ${step}`;

const OBSTACLES = {
  starting: "Its run has not started yet.",
  finished: "Its run is finished.",
  closed: "It is closed.",
  paused: "It is paused.",
  stalled: "Its run is held up.",
  "no-validators": "No validator is online to accept work.",
  "no-escrow": "Its escrow is spent.",
};

/** Why a node that joined now would earn nothing. Null if it could earn. */
export function obstacle({ status, outlook }) {
  const code = status === "open" ? outlook.state : status;
  return code === "training" ? null : (OBSTACLES[code] ?? `${spelt(code)}.`);
}

export const device = (code) => ({ cuda: "NVIDIA GPU", cpu: "CPU" })[code] ?? code;
export const engine = (code) => ({ vllm: "vLLM", torch: "PyTorch" })[code] ?? code;
export const chain = (id) => ({ 84532: "Base Sepolia", 1337: "Dev chain", 31337: "Dev chain" })[id] ?? `Chain ${id}`;
