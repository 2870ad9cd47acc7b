# Training in stages, each on the result of the last. Every stage's folder loads by itself.
# Prepare one data file per stage (docs/reference/data.md), put their names below, then:
#
#   accelerate launch recipes/layered.py --config recipes/layered.yaml --model_name_or_path MODEL
#
# Keys at the top hold for all stages, a stage's own win over them, and flags win over both: add --replay 0 to
# train each stage on its own data only. Append a stage later, and the same command trains only that one.
# For a single task, use recipes/lora.py or recipes/full.py.
output_dir: runs/layered
replay: 0.25
stages:
  - name: first  # A new adapter.
    train_file: first.jsonl
  - name: second  # Another, over the frozen first.
    train_file: second.jsonl
  - name: top  # Both are folded into the model, and its top blocks train.
    method: full
    blocks: top 2
    train_file: second.jsonl
