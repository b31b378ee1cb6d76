//! What `generate` and `perplexity` share: the flags that say how a model runs, and loading it.

use std::path::Path;
use std::time::Instant;

use clap::ValueEnum;
use ferrofuse::{Device, SimulatorOptions};
use ferrofuse_model::{Model, Source};

use crate::backend::{self, ArchName, Backend};
use crate::failure::Result;
use crate::progress::Progress;
use crate::text::say;

#[derive(clap::Args)]
pub struct Setup {
    /// The type of the KV cache
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    kv_dtype: KvDtype,
    /// Where to run
    #[arg(long, default_value = "auto")]
    backend: Backend,
    /// Use these kernels, rather than the best for the device
    #[arg(long)]
    arch: Option<ArchName>,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvDtype {
    /// That of the activations: f16 or bf16
    Auto,
    /// e4m3, with the checkpoint's `k_scale` and `v_scale` if it has them
    Fp8,
}

impl Setup {
    pub fn source(&self, model: &Path) -> Result<Source> {
        let source = Source::open(model)?;
        Ok(match self.kv_dtype {
            KvDtype::Auto => source,
            KvDtype::Fp8 => source.with_fp8_cache()?,
        })
    }

    /// Opens the device and downloads the weights, unless they would not fit it together with such a decoder.
    pub fn prepare(&self, source: &Source, prompt_lens: &[usize], new_tokens: usize) -> Result<Device> {
        let device = backend::open_with(self.backend, self.arch, || simulator(self.arch))?;
        source.config().check_memory(&device, prompt_lens, new_tokens)?;
        let downloading = Progress::new("downloading");
        source.download(|done, total| downloading.set(done, total))?;
        Ok(device)
    }
}

/// The simulator's race checks belong to the tests; without them it is faster. The host's memory is the limit.
fn simulator(arch: Option<ArchName>) -> Device {
    backend::simulated_for(arch, SimulatorOptions::new().memory(1 << 40).checks(false))
}

pub fn load(device: &Device, source: &Source) -> Result<Model> {
    let (progress, started) = (Progress::new("loading"), Instant::now());
    let model = Model::load(&device.stream()?, source, |done, total| progress.set(done, total))?;
    let (mebibytes, seconds) = (model.weight_bytes() as f64 / f64::from(1 << 20), started.elapsed());
    let types = Vec::from_iter(model.weight_dtypes().iter().map(ToString::to_string)).join(" and ");
    say!("loaded {mebibytes:.1} MiB of {types} weights in {:.1} s", seconds.as_secs_f64());
    Ok(model)
}
