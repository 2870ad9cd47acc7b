# A LoRA adapter on every linear layer of a model. It finds its own rate and stops by itself.
# Prepare a file of chats, prompts and responses, texts, or labelled texts (docs/reference/data.md), then:
#
#   accelerate launch recipes/lora.py --config recipes/lora.yaml --model_name_or_path MODEL --train_file FILE
#
# Keys are named as the flags, and flags win: add --lora_r 64 for a larger adapter.
# A key here counts as set, so adding learning_rate turns the automatic rate off, and max_steps the automatic stop.
# The rows and the model choose the task (docs/reference/tasks.md).
output_dir: runs/lora
optim: emonavi
lora_r: 16
lora_target_modules: [all-linear]
save_steps: 100
