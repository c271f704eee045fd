"""The entry points."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import transformers

from lossd._models.failures import summary
from lossd._models.parts import unwrapped
from lossd.client import Client
from lossd.errors import InvalidArgument
from lossd.objectives import Objective
from lossd.routes import Route
from lossd.teacher import Teacher
from lossd.tokenizers import TokenizerPair
from lossd.transformers._across import (
    check_teacher_arguments,
    find_paired,
    loaded_tokenizer,
    tokenizer_of_teacher,
)
from lossd.transformers._forward import Forward, applied_to
from lossd.transformers._loss import TokenLoss
from lossd.transformers._prompts import TeacherPrompt
from lossd.transformers._steps import saves_its_place, started_ahead
from lossd.transformers._teachers import AnyTeacher, choose_client

_Model = TypeVar("_Model")
_Batch = TypeVar("_Batch")


def _own_tokenizer(model: Any) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        if len(tokenizer) > len(tokenizer.all_special_ids):  # Else its files are missing.
            return tokenizer
        cause = "it has no tokens"
    except Exception as error:
        cause = summary(error)
    raise InvalidArgument(
        f"pass tokenizer=, to be compared with the teacher's: the model's own cannot be loaded "
        f"from {model.name_or_path!r} ({cause})"
    )


def _applied(model: Any) -> Forward:
    if (forward := applied_to(model)) is None:
        raise InvalidArgument("call lossd.transformers.apply on the model first")
    return forward


def apply(
    model: _Model,
    *,
    teacher: AnyTeacher | None = None,
    teacher_tokenizer: Any = None,
    teacher_prompt: str | Callable[[list[int]], Any] | None = None,
    objective: Objective | None = None,
    tokenizer: Any = None,
    client: Route | None = None,
    cut_vocab: bool = False,
    precision: str | None = None,
) -> _Model:
    """Makes model(..., labels=labels) get its loss from lossd, with no logits. Returns the model.

    Without labels it is unchanged. A model whose logits or loss lossd cannot prove to be those of
    its own code is refused by name. Applying again replaces the arguments.

    - **The check** runs in training and in evaluation mode, and again if the head, its hooks, the
      `loss_function` or a factor in the config changes. It covers a `forward` that you have set on
      the model, so add any term of your own after `apply`.
    - **The loss** shifts labels as the model does. It honours `num_items_in_batch`, `shift_labels`,
      packing by `position_ids`, tied weights, and a mixture of experts' auxiliary loss.
    - **PEFT** may come before or after. The head may be in `modules_to_save` or have plain LoRA. A
      head that is quantised, or has another kind of adapter, is refused.
    - **Logits** come with the loss when a Trainer has `compute_metrics` or runs `predict`. Pass
      `skip_logits=False` to get them elsewhere, as in a `compute_loss` that reads them.
    - **The head's gradient** is in `.grad` before anything clips it. Under a Trainer it comes from
      a server once a step. Elsewhere, and under FSDP1 or DeepSpeed, it comes with each micro-batch.
    - **The teacher** starts a step ahead under a Trainer. In a loop, use `ahead`.
    - **Left padding** is moved to the right when there is a teacher. In such a batch a label on a
      sequence's first token adds nothing, and `output_hidden_states` and `output_attentions` are
      refused.
    - **Saving** with `save_pretrained` writes an ordinary model. A copy or a pickle keeps the loss.
      A pickle has the server's address and the teacher's version, and takes its credentials from
      the environment.

    These are refused:

    - TRL's own trainers, and Liger-Kernel's `fused_linear_cross_entropy` if it is patched in later,
      because they replace the model's loss. Use `lossd.trl`, and turn that option off.
    - A Trainer's `label_smoothing_factor` or `compute_loss_func`, with a teacher or an objective.
      With neither, they work from the model's logits and lossd is not called. To smooth labels
      without logits, pass `objective=lossd.CrossEntropy(label_smoothing=0.1)`.
    - Images, a cache, a learned prompt, or positions that do not start at 0, with a teacher,
      because a teacher reads whole sequences of token ids.

    Args:
        model: a causal transformers model, with or without PEFT.
        teacher: a name, a lossd.Teacher, or the pathlib.Path of a folder of states. The rows that
            have a label are then distilled. A name that is not yet served raises NotFound, so for
            a worker that may still be loading, pass `client.teacher(name, tokenizer, wait=600)`.
        teacher_tokenizer: the teacher's, if it is not the model's: a transformers tokenizer, a name
            or folder to load one from, or a lossd.TokenizerPair, which also sets `span_weight`.
            The teacher then reads the same text in its own tokens and chat template. A Trainer
            logs `scored_share`. A batch in which no row can be scored gives a warning, and a run
            that begins with eight of those is refused.
        teacher_prompt: what the teacher reads in place of the tokens before a sequence's first
            label. It is a function of those token ids, or the key under which each batch has its
            prompts, for which a Trainer needs a PromptCollator. A prompt is token ids, text or
            messages, and is in the teacher's tokens. The function may be called twice, and must
            answer alike.
        objective: by default lossd.CrossEntropy(), or lossd.KL() with a teacher. A divergence with
            no teacher takes teacher_top_ids and teacher_top_log_probs from each batch.
        tokenizer: the model's, which without `teacher_tokenizer` must be the teacher's too. By
            default it is a TokenizerPair's, or is loaded from where the model was.
        client: by default a lossd.Teacher's, or $LOSSD_ADDRESS's, or a lossd.Engine. With an
            Engine, a name is one of the server at $LOSSD_ADDRESS.
        cut_vocab: cuts vocabularies of different sizes to their shared prefix. Across tokenizers
            nothing is cut.
        precision: by default "exact"; or "fast" for GEMMs in 8 bits.
    """
    inner = unwrapped(model)
    if not isinstance(inner, transformers.PreTrainedModel) or inner.config.is_encoder_decoder:
        raise InvalidArgument(
            f"the model is a {type(inner).__name__}, but must be a causal transformers model"
        )
    route, found, pair = choose_client(client, teacher), None, None
    if isinstance(route, Client):
        route.server_info()  # Fails now if there is none, and not in the first step.
    check_teacher_arguments(teacher, teacher_tokenizer)
    teacher_tokenizer = loaded_tokenizer(teacher_tokenizer)
    if isinstance(teacher_tokenizer, TokenizerPair) and tokenizer is None:
        tokenizer = teacher_tokenizer.student
    if teacher is not None:
        if (
            isinstance(teacher, Teacher)
            and not teacher.info.tokenizer
            and teacher_tokenizer is None
        ):
            found = teacher
        else:
            tokenizer = _own_tokenizer(inner) if tokenizer is None else tokenizer
            found, pair = find_paired(route, teacher, tokenizer, teacher_tokenizer)
    reader = tokenizer_of_teacher(teacher_tokenizer, tokenizer)
    prompt = None if teacher_prompt is None else TeacherPrompt(teacher_prompt, reader)
    loss = TokenLoss(objective, found, route, precision, cut_vocab, prompt, pair)
    if (forward := applied_to(inner)) is None:
        Forward(inner, loss)
    else:
        forward.use(loss)
    return model


def ahead(model: Any, batches: Iterable[_Batch], count: int = 4) -> Iterator[_Batch]:
    """Yields the batches, and starts the model's teacher `count` ahead. A Trainer does so itself.

    Each is a mapping of the keywords that the model will be called with. A loader that saves its
    own place is not read ahead, since it would count those batches as done.
    """
    return started_ahead(batches, _applied(model).start, 0 if saves_its_place(batches) else count)


def scored_share(model: Any) -> float | None:
    """The share of labelled rows that a teacher with another tokenizer has scored.

    It is of this process's batches since the last such call, in the model's present mode, which is
    training or evaluation. It is None if there were none. A Trainer takes it for each log.
    """
    return _applied(model).share.take(unwrapped(model).training)
