//! `quantize MODEL`, and `generate` on what it writes.

use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::thread::sleep;
use std::time::Duration;

use ferrofuse::reference::nvfp4::dequantize;
use safetensors::Dtype::{BF16, F8_E4M3, F32, U8};
use serde_json::{Value, json};

use super::{Counter, generate};
use crate::support::{Folder, Tensor, backend, outcome};

/// Zeros, and 3/8 halved up to three times, with either sign. Both formats hold these without loss.
fn lossless(shape: &[usize], seed: u64) -> Tensor {
    let random = Tensor::random(BF16, shape, seed).values();
    let magnitudes = [0.0f64, 0.375, 0.1875, 0.09375];
    Tensor::new(BF16, shape, |at| magnitudes[(random[at].abs() * 64.0) as usize % 4].copysign(random[at]))
}

/// A model whose layer matters, with the projections that `make` gives for each shape and seed.
fn llama(make: fn(&[usize], u64) -> Tensor) -> Counter {
    let mut model = Counter::new().with_keys(json!({"intermediate_size": 160, "eos_token_id": []}));
    for (seed, (name, tensor)) in (0..).zip(&mut model.tensors).filter(|(_, it)| it.0.contains("layers")) {
        *tensor = match name.rsplit('.').nth(1).unwrap() {
            "gate_proj" | "up_proj" => make(&[160, 16], seed),
            "down_proj" => make(&[16, 160], seed),
            module if module.ends_with("_proj") => make(&[16, 16], seed),
            _ => Tensor::full(BF16, &[16], 0.5),
        };
    }
    model
}

/// Its experts are stacked and transposed. Each token meets both, so rounding cannot change the choice.
fn gpt_oss() -> Counter {
    let mut model = llama(lossless).with_keys(json!({
        "model_type": "gpt_oss", "architectures": null, "num_local_experts": 2, "num_experts_per_tok": 2,
        "num_key_value_heads": 1, "head_dim": 16, "attention_bias": false,
    }));
    model.tensors.retain(|(name, _)| !name.contains("mlp"));
    let shapes: [(&str, &[usize]); 7] = [
        ("self_attn.sinks", &[1]),
        ("mlp.router.weight", &[2, 16]),
        ("mlp.router.bias", &[2]),
        ("mlp.experts.gate_up_proj", &[2, 16, 320]),
        ("mlp.experts.gate_up_proj_bias", &[2, 320]),
        ("mlp.experts.down_proj", &[2, 160, 16]),
        ("mlp.experts.down_proj_bias", &[2, 16]),
    ];
    let tensor = |(seed, (name, shape))| (format!("model.layers.0.{name}"), lossless(shape, seed));
    model.tensors.extend((20..).zip(shapes).map(tensor));
    model
}

fn json(folder: &Folder, name: &str) -> Value {
    serde_json::from_slice(&fs::read(folder.path(name)).unwrap()).unwrap()
}

#[test]
fn a_quantised_model_gives_the_logits_of_its_original() {
    for (model, shards) in [(llama(lossless), 3), (gpt_oss(), 1)] {
        let folder = model.save(shards);
        let flags = "--prompt abc --max-tokens 1 --logits out";
        generate(&folder, flags).ends(0, &[]);
        let expected = folder.load("out")["logits"].values();
        for format in ["nvfp4", "fp8"] {
            folder.run(&format!("quantize model --format {format} --out {format}/")).ends(0, &["quantised"]);
            let said =
                folder.run(&format!("generate {format} {flags} --backend {}", backend())).ends(0, &[]).stderr;
            assert!(said.to_lowercase().contains(&format!("{format} and bf16 weights")), "{said}");
            folder.load("out")["logits"].assert_near(&expected, 0.03);
        }
    }
}

#[test]
fn the_output_follows_the_published_conventions() {
    let folder = llama(|shape, seed| Tensor::full(BF16, shape, seed as f64)).save(1);
    let (gate, module) =
        ("model.layers.0.mlp.gate_proj.weight", |name| format!("model.layers.0.{name}_proj.weight"));
    folder.run("quantize model --format fp8 --out fp8").ends(0, &["no whole number of blocks"]);
    let (tensors, config) = (folder.load("fp8/model.safetensors"), json(&folder, "fp8/config.json"));
    assert_eq!(tensors[gate], Tensor::full(F8_E4M3, &[160, 16], 0x7e.into()));
    assert_eq!(tensors[&format!("{gate}_scale_inv")], Tensor::full(F32, &[2, 1], (9.0f32 / 448.0).into()));
    assert_eq!(tensors["lm_head.weight"], folder.load("model/model.safetensors")["lm_head.weight"]);
    let expected = json!({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
        "weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]});
    assert_eq!(
        (&config["quantization_config"], &config["a_remark"]),
        (&expected, &json!("that changes nothing"))
    );

    fs::create_dir(folder.path("nvfp4")).unwrap();
    folder.run("quantize model --format nvfp4 --out nvfp4").ends(0, &[]);
    let tensors = folder.load("nvfp4/model.safetensors");
    assert_eq!((tensors[gate].dtype, &tensors[gate].shape[..]), (U8, &[160, 8][..]));
    // Each fused set has the global scale of its largest member.
    let names =
        ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"];
    for (name, largest) in names.into_iter().zip([7.0f32, 7.0, 7.0, 8.0, 10.0, 10.0, 11.0]) {
        assert_eq!(tensors[&(module(name) + "_scale_2")], Tensor::full(F32, &[], (largest / 2688.0).into()));
    }
    assert_eq!(json(&folder, "nvfp4/config.json")["quantization_config"]["quant_algo"], "W4A16_NVFP4");
    assert_eq!(
        json(&folder, "nvfp4/hf_quant_config.json")["quantization"]["exclude_modules"],
        json!(["lm_head"])
    );
}

#[test]
fn the_search_makes_no_scale_group_worse() {
    let bell = |shape: &[usize], seed| {
        let terms = [0, 100, 200].map(|more| Tensor::random(BF16, shape, seed + more).values());
        Tensor::new(BF16, shape, |at| terms.iter().map(|term| term[at]).sum())
    };
    let (folder, name) = (llama(bell).save(1), "model.layers.0.mlp.down_proj.weight");
    let original = folder.load("model/model.safetensors")[name].values();
    let errors = |flag: &str, out: &str| -> Vec<f64> {
        folder.run(&format!("quantize model --format nvfp4 {flag} --out {out}")).ends(0, &[]);
        let tensors = folder.load(&format!("{out}/model.safetensors"));
        let [codes, scales, global] = ["", "_scale", "_scale_2"].map(|end| &tensors[&format!("{name}{end}")]);
        let values = dequantize(&codes.bytes, &scales.bytes, global.values()[0] as f32).unwrap();
        let squares =
            Vec::from_iter(values.iter().zip(&original).map(|(&it, x)| (f64::from(it) - x).powi(2)));
        squares.chunks(16).map(|group| group.iter().sum()).collect()
    };
    let (plain, searched) = (errors("", "plain"), errors("--search", "searched"));
    assert!(searched.iter().zip(&plain).all(|(searched, plain)| *searched <= plain * 1.0001));
    let [plain, searched] = [plain, searched].map(|groups| groups.iter().sum::<f64>().sqrt());
    assert!(searched < 0.9 * plain, "the error fell only from {plain} to {searched}");
}

#[test]
fn a_projection_that_nvfp4_cannot_hold_is_ignored() {
    let mut model = Counter::new().with_keys(json!({"intermediate_size": 24}));
    for (name, shape) in [("gate", [24, 16]), ("up", [24, 16]), ("down", [16, 24])] {
        let name = format!("model.layers.0.mlp.{name}_proj.weight");
        model = model.with_tensor(&name, Some(Tensor::full(BF16, &shape, 0.0)));
    }
    let folder = model.save(1);
    folder.run("quantize model --format nvfp4 --out small").ends(0, &["down_proj", "stay as they are"]);
    let ignored = &json(&folder, "small/config.json")["quantization_config"]["ignore"];
    assert_eq!(*ignored, json!(["lm_head", "model.layers.0.mlp.down_proj"]));
    let line = format!("generate small --tokens 3 --max-tokens 2 --backend {}", backend());
    assert_eq!(folder.run(&line).ends(0, &[]).stdout, "4,5\n");
}

#[test]
fn an_empty_folder_stays_private_and_is_not_replaced_under_the_shell() {
    let folder = llama(lossless).save(1);
    let out = folder.path("small");
    fs::create_dir(&out).unwrap();
    fs::set_permissions(&out, fs::Permissions::from_mode(0o700)).unwrap();
    outcome(&mut folder.in_shell("cd small", "quantize ../model --format fp8 --out ."))
        .ends(2, &["current folder"]);
    folder.run("quantize model --format fp8 --out small").ends(0, &[]);
    assert_eq!(out.metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn a_failure_leaves_nothing_behind() {
    let last = "model.layers.0.self_attn.v_proj.weight";
    let broken = llama(lossless).with_tensor(last, Some(Tensor::full(BF16, &[16, 16], f64::NAN))).save(2);
    broken.run("quantize model --format fp8 --out small").ends(2, &[last, "NaN"]);
    assert_eq!(Vec::from_iter(broken.listing()), ["model"]);

    let folder = llama(lossless).save(1);
    folder.run("quantize model --format fp8 --out fp8").ends(0, &[]);
    let cases = [
        ("model --format fp8 --out model", "not an empty folder"),
        ("model --format fp8 --out model/config.json", "not an empty folder"),
        ("model --format fp8 --out nowhere/small", "its folder does not exist"),
        ("model --format fp8 --search --out small", "only for NVFP4"),
        ("model --format int4 --out small", "--format"),
        ("model --out small", "--format"),
        ("model model --format fp8 --out small", "one model"),
        ("model --format nvfp4 --share-scale --out small", "cannot be used with"),
        ("fp8 --format nvfp4 --out small", "quantised already"),
    ];
    cases.iter().for_each(|(line, words)| drop(folder.run(&format!("quantize {line}")).ends(2, &[words])));
    outcome(&mut folder.in_shell("ulimit -f 8", "quantize model --format fp8 --out small"))
        .ends(1, &["cannot write"]);
    assert_eq!(Vec::from_iter(folder.listing()), ["fp8", "model"]);
}

/// Removing a large model's shards takes long enough for the last ones to be written meanwhile.
#[test]
fn a_signal_leaves_nothing_although_the_work_could_still_finish() {
    const FILES: usize = 10_000;
    let folder = llama(lossless).save(1);
    // Standard error is full, so the program waits at its notice about ragged blocks, with the draft made.
    let (mut reader, mut writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while writer.write(&[0; 4096]).is_ok() {}
    writer.set_nonblocking(false).unwrap();
    let line = "quantize model --format fp8 --out small";
    let mut child = folder.command().args(line.split(' ')).stderr(OwnedFd::from(writer)).spawn().unwrap();
    let id = child.id() as i32;
    let mut wait_until = |is_done: &dyn Fn() -> bool| {
        while !is_done() && child.try_wait().unwrap().is_none() {
            sleep(Duration::from_millis(1));
        }
    };

    wait_until(&|| folder.listing().len() > 1);
    let draft = folder.path(folder.listing().iter().find(|name| name.starts_with('.')).unwrap());
    (0..FILES).for_each(|name| fs::write(draft.join(name.to_string()), "").unwrap());
    // SAFETY: the child has not been reaped, so the id is still its own.
    unsafe { libc::kill(id, libc::SIGTERM) };
    wait_until(&|| fs::read_dir(&draft).map_or(0, Iterator::count) < FILES);
    io::copy(&mut reader, &mut io::sink()).unwrap();

    let signal = child.wait().unwrap().signal();
    assert_eq!((signal, Vec::from_iter(folder.listing())), (Some(libc::SIGTERM), vec!["model".to_owned()]));
}
