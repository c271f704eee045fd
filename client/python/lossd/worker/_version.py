"""A model as it was when its worker published it."""

import hashlib
from typing import Any

from lossd._models import parts
from lossd._models.transform import transform_of
from lossd.v1 import teacher_pb2
from lossd.worker import _checks, _fingerprint
from lossd.worker._backbone import Backbone
from lossd.worker._head import teachers_head


class Version:
    """Shares the model's weights, and so holds only for as long as fault() finds nothing."""

    def __init__(self, name: str, model: Any, tokenizer: bytes, watched: bool) -> None:
        """Puts the model in evaluation mode. InvalidArgument if it cannot be a teacher."""
        transform = transform_of(model)
        _checks.check_weights(model)
        self._model, self._watched = parts.without_runtime(model.eval()), watched
        self.head = teachers_head(self._model, transform)
        self.backbone = Backbone(self._model, transform)
        _checks.check_model(self._model, self.backbone, self.head)

        self._settings = _fingerprint.settings(self._model)
        self._weights = _fingerprint.weights(self._model)
        described = f"{self._settings} {transform} {self.backbone.max_length}".encode()
        described += _fingerprint.own_code(self._model).encode()
        self.spec = teacher_pb2.TeacherSpec(
            name=name,
            version=hashlib.sha256(described + self._weights + tokenizer).digest()[:16],
            tokenizer=tokenizer,
            input_vocab=self.backbone.input_vocab,
            max_length=self.backbone.max_length,
        )
        """All but the head's reference."""

    def fault(self, *, read_weights: bool = True) -> str | None:
        """Why the model is no longer this version, if it is not."""
        if not self._watched:
            return None
        if any(module.training for module in self._model.modules()):
            return "the teacher's model is in training mode; serve a copy that is not trained"
        if self._settings != _fingerprint.settings(self._model) or (
            read_weights and self._weights != _fingerprint.weights(self._model)
        ):
            return (
                "the teacher's model has changed since this version; worker.refresh() publishes "
                "it as a new one"
            )
        return None
