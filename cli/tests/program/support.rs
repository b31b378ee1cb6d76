//! A scratch folder, the files in it, and runs of the CLI there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    /// Element `i` is `value(i)`.
    pub fn new(dtype: Dtype, shape: &[usize], value: impl Fn(usize) -> f64) -> Self {
        let encode = |value: f64| match dtype {
            Dtype::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
            Dtype::F32 => (value as f32).to_le_bytes().to_vec(),
            Dtype::F64 => value.to_le_bytes().to_vec(),
            Dtype::I32 => (value as i32).to_le_bytes().to_vec(),
            Dtype::I64 => (value as i64).to_le_bytes().to_vec(),
            _ => vec![value as u8],
        };
        let bytes = (0..shape.iter().product()).map(value).flat_map(encode).collect();
        Self { dtype, shape: shape.to_vec(), bytes }
    }

    pub fn full(dtype: Dtype, shape: &[usize], value: f64) -> Self {
        Self::new(dtype, shape, |_| value)
    }

    /// Scattered multiples of 1/64 from -1 to 1, which every type holds exactly.
    pub fn random(dtype: Dtype, shape: &[usize], seed: u64) -> Self {
        Self::new(dtype, shape, |index| {
            let hash = (index as u64 + (seed << 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            ((hash ^ (hash >> 29)).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 57) as f64 / 64.0 - 1.0
        })
    }

    pub fn indices(shape: &[usize], values: &[i32]) -> Self {
        Self::new(Dtype::I32, shape, |index| values[index].into())
    }

    pub fn values(&self) -> Vec<f64> {
        let pairs = || self.bytes.as_chunks().0.iter().copied();
        match self.dtype {
            Dtype::F16 => pairs().map(|bytes| f16::from_le_bytes(bytes).into()).collect(),
            Dtype::BF16 => pairs().map(|bytes| bf16::from_le_bytes(bytes).into()).collect(),
            Dtype::F32 => {
                self.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect()
            }
            other => panic!("{other} is not a result's type"),
        }
    }

    /// Requires each value to be within bf16's precision of the expected one, or within `slack`.
    #[track_caller]
    pub fn assert_near(&self, expected: &[f64], slack: f64) {
        let values = self.values();
        assert_eq!(values.len(), expected.len());
        for (index, (&value, &expected)) in values.iter().zip(expected).enumerate() {
            let is_near = value == expected
                || (expected.is_finite() && (value - expected).abs() <= slack + expected.abs() / 128.0);
            assert!(is_near, "element {index} is {value}, not {expected}");
        }
    }
}

pub fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

pub fn backend() -> String {
    std::env::var("FERROFUSE_BACKEND")
        .ok()
        .filter(|name| !name.is_empty())
        .unwrap_or_else(|| "auto".to_owned())
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Requires this exit status, and each of `parts` on standard error.
    #[track_caller]
    pub fn ends(self, status: i32, parts: &[&str]) -> Self {
        assert_eq!(self.status, Some(status), "{}\n{}", self.stdout, self.stderr);
        for part in parts {
            assert!(self.stderr.contains(part), "`{part}` is not in:\n{}", self.stderr);
        }
        self
    }
}

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A folder with these tensors in the file `in`.
    pub fn with(tensors: &[(&str, Tensor)]) -> Self {
        let folder = Self::new();
        folder.save("in", tensors);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn save(&self, name: &str, tensors: &[(&str, Tensor)]) {
        let views = tensors
            .iter()
            .map(|(name, it)| (name, TensorView::new(it.dtype, it.shape.clone(), &it.bytes).unwrap()));
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    /// Writes tensors of zeros as holes in the file, so that they may be of any size.
    pub fn save_zeros(&self, name: &str, tensors: &[(&str, Dtype, &[usize])]) {
        let mut end = 0;
        let describe = |&(name, dtype, shape): &(&str, Dtype, &[usize])| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (
                name.to_owned(),
                serde_json::json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}),
            )
        };
        let header = serde_json::Value::Object(tensors.iter().map(describe).collect()).to_string();
        fs::write(self.path(name), [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
            .unwrap();
        let file = fs::File::options().write(true).open(self.path(name)).unwrap();
        file.set_len((8 + header.len() + end) as u64).unwrap();
    }

    /// The names of the files at the folder's top.
    pub fn listing(&self) -> BTreeSet<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    pub fn load(&self, name: &str) -> BTreeMap<String, Tensor> {
        let bytes = fs::read(self.path(name)).unwrap();
        let owned = |view: TensorView<'_>| Tensor {
            dtype: view.dtype(),
            shape: view.shape().to_vec(),
            bytes: view.data().to_vec(),
        };
        SafeTensors::deserialize(&bytes)
            .unwrap()
            .tensors()
            .into_iter()
            .map(|(name, view)| (name, owned(view)))
            .collect()
    }

    pub fn command(&self) -> Command {
        let program =
            std::env::var_os("FERROFUSE_PROGRAM").unwrap_or_else(|| env!("CARGO_BIN_EXE_ferrofuse").into());
        let mut command = Command::new(program);
        command.current_dir(self.0.path());
        command
    }

    /// Runs the CLI on a line of arguments that hold no spaces.
    pub fn run(&self, line: &str) -> Outcome {
        outcome(self.command().args(line.split_whitespace()))
    }

    /// The CLI with a line of arguments, which may redirect, in a shell that has first run `setup`.
    pub fn in_shell(&self, setup: &str, line: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.current_dir(self.0.path()).arg("-c").arg(format!("{setup}\nexec \"$0\" {line}"));
        shell.arg(self.command().get_program());
        shell
    }

    /// The tensors that `ferrofuse run LINE` writes, on the reference and then, verified, on the backend.
    #[track_caller]
    pub fn results(&self, line: &str) -> [BTreeMap<String, Tensor>; 2] {
        self.run(&format!("run {line} --out reference --backend reference")).ends(0, &["backend: reference"]);
        self.run(&format!("run {line} --out kernels --verify --backend {}", backend()))
            .ends(0, &["backend: ", "verified"]);
        [self.load("reference"), self.load("kernels")]
    }

    /// Requires `ferrofuse run LINE` to refuse with this status and these words, and to change no file.
    #[track_caller]
    pub fn refuses(&self, line: &str, status: i32, parts: &[&str]) {
        fs::write(self.path("out"), "earlier").unwrap();
        let count = || self.listing().len();
        let before = count();
        for backend in ["reference", "sim"] {
            self.run(&format!("run {line} --out out --backend {backend}")).ends(status, parts);
        }
        assert_eq!((fs::read_to_string(self.path("out")).unwrap().as_str(), count()), ("earlier", before));
    }
}

pub fn outcome(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Outcome { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}
