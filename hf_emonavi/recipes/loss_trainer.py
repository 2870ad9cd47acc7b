"""The part of the recipes' Trainer that makes batches and computes their token-weighted loss."""

from typing import Any

import torch
from datasets import Dataset
from transformers import Trainer

from hf_emonavi.data.batches import Collator, split_batch
from hf_emonavi.recipes.job import Job
from hf_emonavi.tasks import chunks, losses

# On a CPU, a pass through the model has a fixed cost of about this many tokens: reading the weights, and Python.
CPU_PASS_TOKENS = 64
# A model with fewer weights spends its time in Python, however many tokens are padding.
SMALLEST_SPLIT_MODEL = 10_000_000


class LossTrainer(Trainer):
    def __init__(self, *, model: Any, job: Job, eval_dataset: Dataset) -> None:
        args = job.args
        super().__init__(
            model=model,
            args=args,
            train_dataset=job.corpus.train,
            eval_dataset=eval_dataset,
            processing_class=job.base.tokenizer,
            data_collator=Collator(job.base.pad_token_id(), classify=bool(job.corpus.labels)),
            compute_metrics=losses.mean_scores,
        )
        self._loss_shifts_labels = False  # Trainer is to count every label: a row's first token never has one.
        head: Any = None if args.torch_compile or job.corpus.labels else model.get_output_embeddings()
        # Those engines gather the output layer, and reduce its gradient, around one call of it.
        chunkable = hasattr(head, "out_features") and not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        with self.accelerator.autocast():
            in_chunks = chunkable and chunks.has_plain_logits(model, head)
        self._scorer = losses.Scorer(head, in_chunks, args.label_smoothing_factor)
        self.compute_loss_func = self._scorer.share_of_step
        alone_on_cpu = args.device.type == "cpu" and args.world_size == 1 and not self.is_deepspeed_enabled
        self._splits = alone_on_cpu and not args.torch_compile and model.num_parameters() >= SMALLEST_SPLIT_MODEL

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        """Accumulate over rows of like length, where that spares more padding than the further passes cost."""
        step = super().training_step
        parts = split_batch(inputs, CPU_PASS_TOKENS) if self._splits else [inputs]
        return torch.stack([step(model, part, num_items_in_batch) for part in parts]).sum()

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with self._scorer.sparing(inputs["labels"]):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple[Any, ...]:
        """Sums and counts by row. Trainer's mean of batch means would depend on the batch size."""
        inputs = self._prepare_inputs(inputs)
        labels = inputs.pop("labels")
        with torch.no_grad(), self.compute_loss_context_manager(), self._scorer.sparing(labels):
            return None, *self._scorer.row_scores(model(**inputs).logits, labels)
