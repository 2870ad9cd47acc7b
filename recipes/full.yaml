# All the weights of a model. It finds its own rate and stops by itself.
# Prepare a file of chats, prompts and responses, texts, or labelled texts (docs/reference/data.md), then:
#
#   accelerate launch recipes/full.py --config recipes/full.yaml --model_name_or_path MODEL --train_file FILE
#
# Keys are named as the flags, and flags win: add --dtype bfloat16 to keep the weights in 16 bits.
# A key here counts as set, so adding learning_rate turns the automatic rate off, and max_steps the automatic stop.
# If the model does not fit one GPU, use recipes/lora.py, or a sharded layout from recipes/accelerate/.
output_dir: runs/full
optim: emonavi
save_steps: 100
