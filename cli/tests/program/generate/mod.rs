//! `generate`, on a model that counts. The tests of `ferrofuse-model` compare real ones with transformers.

mod formats;
mod hub;
mod mock;
mod quantize;
mod refusals;

use std::fs;

use safetensors::Dtype::{BF16, F16, F32, I32};
use serde_json::{Value, json};

use crate::support::{Folder, Outcome, Tensor, backend, outcome};

/// The tokens, in which `▁` is a space. The three bytes make up `€`.
const VOCABULARY: [&str; 16] =
    ["<s>", "a", "b", "▁", "c", "<0xE2>", "<0x82>", "<0xAC>", "d", "</s>", "?", "x", "y", "z", "<user>", "!"];

/// A model whose next token is always the last one's id plus 1: its layer adds nothing to a one-hot embedding.
struct Counter {
    config: Value,
    tensors: Vec<(String, Tensor)>,
}

impl Counter {
    fn new() -> Self {
        let shifted = |by| Tensor::new(BF16, &[16, 16], move |at| f64::from(at / 16 == (at % 16 + by) % 16));
        let mut tensors = vec![
            ("model.embed_tokens.weight".to_owned(), shifted(0)),
            ("model.norm.weight".to_owned(), Tensor::full(BF16, &[16], 1.0)),
            ("lm_head.weight".to_owned(), shifted(1)),
        ];
        let mut add = |name: &str, shape: &[usize]| {
            tensors.push((format!("model.layers.0.{name}.weight"), Tensor::full(BF16, shape, 0.0)));
        };
        ["input_layernorm", "post_attention_layernorm"].iter().for_each(|name| add(name, &[16]));
        ["q", "k", "v", "o"].iter().for_each(|name| add(&format!("self_attn.{name}_proj"), &[16, 16]));
        ["gate", "up", "down"].iter().for_each(|name| add(&format!("mlp.{name}_proj"), &[16, 16]));
        let config = json!({
            "model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "hidden_size": 16,
            "intermediate_size": 16, "num_attention_heads": 1, "vocab_size": 16, "max_position_embeddings": 20,
            "eos_token_id": 9, "rope_interleaved": false, "a_remark": "that changes nothing",
        });
        Self { config, tensors }
    }

    fn with_keys(mut self, keys: Value) -> Self {
        self.config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        self
    }

    /// Replaces, adds or removes a tensor.
    fn with_tensor(mut self, name: &str, tensor: Option<Tensor>) -> Self {
        self.tensors.retain(|(other, _)| other != name);
        self.tensors.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
        self
    }

    /// A scratch folder with the model in `model/`, in one file or in several shards.
    fn save(&self, shards: usize) -> Folder {
        let (folder, mut places) = (Folder::new(), json!({}));
        let tensors: Vec<_> =
            self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.clone())).collect();
        for (number, tensors) in tensors.chunks(tensors.len().div_ceil(shards)).enumerate() {
            let file =
                if shards == 1 { "model.safetensors".into() } else { format!("shard-{number}.safetensors") };
            folder.save(&format!("model/{file}"), tensors);
            tensors.iter().for_each(|(name, _)| places[name] = json!(file));
        }
        let write =
            |name, json: &Value| fs::write(folder.path("model").join(name), json.to_string()).unwrap();
        if shards > 1 {
            write("model.safetensors.index.json", &json!({"weight_map": places}));
        }
        write("config.json", &self.config);
        write("tokenizer.json", &tokenizer());
        let template = "{{ bos_token }}<user>{{ messages[0].content }}{{ '?' if add_generation_prompt }}";
        write("tokenizer_config.json", &json!({"bos_token": "<s>", "chat_template": template}));
        folder
    }
}

fn tokenizer() -> Value {
    let vocab: Value = VOCABULARY.iter().enumerate().map(|(id, &token)| (token, id)).collect();
    let special = [0, 9, 14].map(|id| {
        json!({"id": id, "content": VOCABULARY[id], "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false})
    });
    json!({
        "added_tokens": special,
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
    })
}

/// Runs `generate model LINE`.
fn generate(folder: &Folder, line: &str) -> Outcome {
    outcome(
        folder.command().args(["generate", "model", "--backend", &backend()]).args(line.split_whitespace()),
    )
}

#[track_caller]
fn prints(folder: &Folder, line: &str, notices: &[&str], expected: &str) {
    assert_eq!(generate(folder, line).ends(0, notices).stdout, format!("{expected}\n"), "{line}");
}

#[test]
fn a_prompt_is_a_chat_unless_it_is_raw() {
    let folder = Counter::new().save(2);
    let report = ["backend: ", "\nloaded ", "prompt: 5 tokens", "generated: 15 tokens", "tokens/s"];
    prints(&folder, "--prompt ab", &report, "xyz!ab c€d");
    // The space is kept, although this tokenizer drops one that begins a text.
    prints(&folder, "--prompt ab --raw", &["prompt: 2 tokens"], " c€d");
    prints(&folder, "--prompt c --raw --max-tokens 1", &[], "\u{fffd}");
    fs::remove_file(folder.path("model/tokenizer_config.json")).unwrap();
    prints(&folder, "--prompt €", &["no chat template"], "d");
}

#[test]
fn tokens_need_no_tokenizer_and_logits_are_written() {
    let folder = Counter::new().save(1);
    fs::remove_file(folder.path("model/tokenizer.json")).unwrap();
    prints(&folder, "--tokens 3,5 --max-tokens 2 --arch sm80", &["sm80 kernels"], "6,7");
    prints(&folder, "--tokens 3,6 --logits out", &[], "7,8,9");
    let out = folder.load("out");
    assert_eq!(out["tokens"], Tensor::new(I32, &[3], |step| 7.0 + step as f64));
    assert_eq!((out["logits"].dtype, &out["logits"].shape[..]), (F32, &[3, 16][..]));
    let expected: Vec<f64> = (0..48).map(|at| if at % 16 == 7 + at / 16 { 4.0 } else { 0.0 }).collect();
    out["logits"].assert_near(&expected, 0.0);
}

#[test]
fn it_stops_at_the_generation_configs_eos_and_at_the_context() {
    let folder = Counter::new().with_keys(json!({"max_position_embeddings": 4})).save(1);
    prints(&folder, "--tokens 0,1,2", &["context of 4 tokens is full"], "3,4");
    fs::write(folder.path("model/generation_config.json"), r#"{"eos_token_id": [2, 11]}"#).unwrap();
    prints(&folder, "--tokens 8", &[], "9,10,11");
}

#[test]
fn tied_embeddings_may_be_stored_under_either_name() {
    let tied = || Counter::new().with_keys(json!({"tie_word_embeddings": true}));
    let frequencies = Some(Tensor::full(F32, &[8], 1.0));
    for absent in ["lm_head.weight", "model.embed_tokens.weight"] {
        let model = tied().with_tensor(absent, None);
        let folder =
            model.with_tensor("model.layers.0.self_attn.rotary_emb.inv_freq", frequencies.clone()).save(1);
        prints(&folder, "--tokens 3 --max-tokens 2", &[], "3,3");
    }
}

/// The embedding fits f16, but not once it is scaled by the square root of the hidden size.
#[test]
fn gemma_in_f16_may_have_activations_beyond_its_range() {
    let mut model = Counter::new().with_keys(json!({
        "model_type": "gemma3_text", "architectures": null, "num_key_value_heads": 1, "head_dim": 16,
    }));
    for norm in
        ["self_attn.q_norm", "self_attn.k_norm", "pre_feedforward_layernorm", "post_feedforward_layernorm"]
    {
        model.tensors.push((format!("model.layers.0.{norm}.weight"), Tensor::full(BF16, &[16], 0.0)));
    }
    for (name, tensor) in &mut model.tensors {
        let (values, scale) = (tensor.values(), if name.contains("embed") { 32_768.0 } else { 1.0 });
        *tensor = Tensor::new(F16, &tensor.shape, |at| scale * values[at]);
    }
    prints(&model.save(1), "--tokens 3 --max-tokens 2", &["of bf16 weights"], "4,5");
}

#[test]
fn sampling_follows_the_seed() {
    let folder = Counter::new().with_keys(json!({"eos_token_id": null})).save(1);
    let run =
        |flags: &str| generate(&folder, &format!("--tokens 0 --max-tokens 8 {flags}")).ends(0, &[]).stdout;
    let (greedy, first) = ("1,2,3,4,5,6,7,8\n", run("--temperature 100 --seed 1"));
    assert_eq!(first, run("--temperature 100 --seed 1"));
    assert_ne!(first, run("--temperature 100 --seed 2"));
    assert_ne!(first, greedy);
    assert_eq!(run("--temperature 100 --top-k 1"), greedy);
    assert_eq!(run("--temperature 100 --top-p 0.01"), greedy);
    assert_eq!(run("--top-k 16 --seed 3"), run("--temperature 1 --seed 3"));
}

/// The next id has a logit of 4, and the 15 others have 0.
#[test]
fn perplexity_is_the_mean_over_each_windows_tokens() {
    let (folder, sum) = (Counter::new().save(1), 4f64.exp() + 15.0);
    let run = |text: &str, window: usize| {
        fs::write(folder.path("text"), text).unwrap();
        folder.run(&format!("perplexity model --text text --window {window} --backend {}", backend()))
    };
    let expected = |right: f64, count: f64| {
        format!("perplexity {:.4} over {count} tokens\n", sum / (4.0 * right / count).exp())
    };
    assert_eq!(run("xyzab", 512).ends(0, &[]).stdout, expected(3.0, 4.0));
    assert_eq!(run("xyzba", 3).ends(0, &[]).stdout, expected(2.0, 3.0));
    run("x", 512).ends(2, &["too short"]);
}
