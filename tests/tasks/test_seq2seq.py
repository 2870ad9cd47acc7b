"""Tokenizers that mark languages, and a base's settings for generation."""

import pytest
import torch
import transformers
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from tests.support import tiny
from tests.support.runs import run_the_cards_example

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
LETTERS = [*"▁abcdefghijklmnopqrstuvwxyz"]
SIZES = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
SIZES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 2}


def translator(path, kind):
    if kind == "nllb":
        vocab = {token: at for at, token in enumerate([*SPECIAL, *LETTERS])}
        tokenizer, config = transformers.NllbTokenizer(vocab=vocab, merges=[]), transformers.M2M100Config
    else:
        vocab = [(token, -1.0) for token in [*SPECIAL, *LETTERS]]
        tokenizer, config = transformers.MBart50Tokenizer(vocab=vocab), transformers.MBartConfig
    torch.manual_seed(0)
    AutoModelForSeq2SeqLM.from_config(config(vocab_size=len(tokenizer), **SIZES)).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.mark.parametrize(
    ("kind", "recipe", "source", "target"),
    [("nllb", "lora", "fra_Latn", "deu_Latn"), ("mbart", "full", "fr_XX", "de_DE")],
)
def test_languages_must_be_given_and_are_trained_and_saved(recipes, tmp_path, kind, recipe, source, target):
    flags = {"model_name_or_path": translator(tmp_path / "model", kind), "max_steps": 1, "src_lang": source}
    assert "Give --src_lang and --tgt_lang" in recipes.error(recipe, **flags)
    assert "--tgt_lang de is no language" in recipes.error(recipe, tgt_lang="de", **flags)
    run = recipes(recipe, tgt_lang=target, **flags)
    names, tokenizer = run_the_cards_example(run), AutoTokenizer.from_pretrained(run)
    examples = tiny.read_json(run / "emonavi_examples.json")
    firsts = [
        examples["input_ids"][0][0],
        names["inputs"]["input_ids"][0, 0],
        examples["labels"][0][0],
        names["output"][0, 1],
    ]
    assert tokenizer.convert_ids_to_tokens(firsts) == [source, source, target, target]
    assert f"--tgt_lang was {target} and is now {source}" in recipes.error(recipe, tgt_lang=source, **flags)


def test_languages_are_refused_where_they_would_be_ignored(recipes, tmp_path):
    assert "--src_lang does not apply" in recipes.error(src_lang="fra_Latn")
    assert "marks no languages" in recipes.error(
        model_name_or_path=tiny.save_model(tmp_path / "t5", "t5"), tgt_lang="de"
    )


@pytest.mark.parametrize(("kind", "recipe"), [("t5", "full"), ("t5", "lora"), ("llama", "lora")])
def test_no_setting_of_the_base_keeps_the_result_from_its_replies(recipes, tmp_path, kind, recipe):
    base = tiny.save_model(tmp_path / "model", kind)
    plain = GenerationConfig.from_pretrained(base)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"response": "red red red"} for row in tiny.counting(16)])
    flags = {"model_name_or_path": base, "train_file": data, "max_steps": 12, "learning_rate": 0.03}
    flags |= {"modules_to_save": "lm_head"} if kind == "llama" else {}
    plain.update(no_repeat_ngram_size=1, repetition_penalty=9.0, min_length=30, num_beams=2, _from_model_config=False)
    plain.save_pretrained(base)
    run = recipes(recipe, optim="adamw_torch", **flags)
    names = run_the_cards_example(run)
    output = names["output"][0, names["inputs"]["input_ids"].shape[1] if kind == "llama" else 1 :]
    free = names["model"].generate(
        input_ids=names["inputs"]["input_ids"],
        max_new_tokens=64,
        no_repeat_ngram_size=0,
        repetition_penalty=1.0,
        min_length=0,
        num_beams=1,
    )
    assert output.tolist() == free[0, -len(output) :].tolist()
    assert "red red" in recipes.other("generate", run, "--prompt", "say red")
