# Trains Qwen3 on preferences with DPO. Both answers share one copy of their prompt. Run it from the repository's root:
#
#     flashmask run paddleformers-cli train examples/dpo.yaml
#
# A setting after the file's name overrides the file, as in `fine_tuning=LoRA` or `model_name_or_path=./my-model`. Nothing
# here names this package or a device: PaddleFormers' attention is `flashmask` by default.
stage: DPO
model_name_or_path: Qwen/Qwen3-0.6B-Base # A folder, or a name to download. Qwen3 needs PaddleFormers 0.4.1.
output_dir: checkpoints/dpo
fine_tuning: Full # Or LoRA.

# Each line of a file holds a prompt in `src` and two answers in `response`. The better one has the higher `sort`.
train_dataset_type: erniekit
train_dataset_path: examples/data/dpo-train.jsonl
train_dataset_prob: "1.0"
eval_dataset_type: erniekit
eval_dataset_path: examples/data/dpo-eval.jsonl
eval_dataset_prob: "1.0"
packing: true
max_seq_len: 512
max_prompt_len: 128

do_train: true
max_steps: 20
gradient_accumulation_steps: 2
learning_rate: 1.0e-6
logging_steps: 1
do_eval: true
evaluation_strategy: steps
eval_steps: 10
save_strategy: "no" # The model is still saved at the end.
report_to: none

# On a CPU, `flashmask run` changes these to float32.
compute_type: bf16
fp16_opt_level: O2
amp_master_grad: true
