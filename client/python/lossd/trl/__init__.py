"""TRL's trainers, with the last layer in lossd. docs/trainers.md describes them."""

from lossd.trl import _versions  # noqa: F401
from lossd.trl.distillation import DistillationTrainer
from lossd.trl.grpo import GRPOTrainer
from lossd.trl.preference import DPOTrainer, KTOTrainer
from lossd.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "DistillationTrainer", "GRPOTrainer", "KTOTrainer", "SFTTrainer"]
