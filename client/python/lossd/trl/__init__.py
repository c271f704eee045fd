"""TRL's trainers, with the last layer in lossd. docs/trainers.md describes them."""

from lossd.trl.distillation import DistillationTrainer
from lossd.trl.grpo import GRPOTrainer
from lossd.trl.preference import DPOTrainer, KTOTrainer

__all__ = ["DPOTrainer", "DistillationTrainer", "GRPOTrainer", "KTOTrainer"]
