"""TRL's trainers, with the last layer in lossd. docs/trainers.md describes them.

They rest on TRL's internals, so importing this module refuses a release that it has not been tested
with. Every trainer takes `client=` and `precision=`. With "fast", the first step fails unless the
device and the trained model's head allow it. A teacher or reference by name starts before the
student's forward pass. It must have the trainer's tokenizer, unless SFTTrainer or
DistillationTrainer is given `teacher_tokenizer=`. They then log `scored_share`.

These results differ from TRL's:

- Each model's logits are those of its own `forward`, where TRL goes by its config.
- Every model reads a sequence from position 0, as it does when it generates. TRL counts left
  padding as positions, which matters for a model such as GPT-2.
- GRPO's cispo caps the ratio at 5 unless `epsilon_high` is set. TRL's default is 0.2.

The head's gradient is summed in float32 and read once a step. Under DeepSpeed, FSDP1 or an
optimizer that steps in the backward pass, it comes with each micro-batch. `lossd.StepLost` stops
the trainer. DPO's `use_weighting` and GRPO's entropy bonus each compute the logits a second time.

A `teacher_prompt` replaces all the tokens before the first that has a label, so a sample with a
label on its first token is refused. A prompt of None keeps the student's. Text and messages get
the tokens and chat template of `teacher_tokenizer`, or without it the trainer's. `max_length` does
not cut the teacher's prompt. It works with `padding_free`, but not with `packing`.

These are refused:

- `loss_type="dft"`, `label_smoothing_factor` and `compute_loss_func`, with a teacher or an
  objective, because TRL would compute a loss of its own.
- GRPO's `vllm_importance_sampling_correction` with top-k, top-p, min-p or structured outputs,
  because lossd normalizes over the whole vocabulary.
- Images and `sync_ref_model`, with a teacher or reference by name, which reads only token ids and
  whose weights the trainer does not hold.
- `teacher_model_init_kwargs` and `teacher_model_revision`, because the worker loads the teacher.
"""

from lossd.trl import _versions  # noqa: F401
from lossd.trl.distillation import DistillationTrainer
from lossd.trl.grpo import GRPOTrainer
from lossd.trl.preference import DPOTrainer, KTOTrainer
from lossd.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "DistillationTrainer", "GRPOTrainer", "KTOTrainer", "SFTTrainer"]
