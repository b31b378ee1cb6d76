//! The file of `--logits`.

use std::path::Path;

use ferrofuse_model::Source;
use safetensors::Dtype;

use crate::failure::{Failure, Result, refuse};
use crate::files::{Entry, Output};
use crate::memory;

pub struct LogitsFile<'a> {
    path: &'a Path,
    output: Output,
    tokens: Vec<u32>,
    logits: Vec<f32>,
}

impl<'a> LogitsFile<'a> {
    pub fn new(path: &'a Path) -> Result<Self> {
        Ok(Self {
            path,
            output: Output::for_flag("--logits", path, [])?,
            tokens: Vec::new(),
            logits: Vec::new(),
        })
    }

    pub fn refuse_overwriting(&self, source: &Source) -> Result<()> {
        if source.holds(self.path)? {
            refuse!("--logits {} is one of the model's files, and would be lost", self.path.display());
        }
        Ok(())
    }

    pub fn push(&mut self, token: u32, logits: &[f32]) -> Result<()> {
        if self.logits.capacity() - self.logits.len() < logits.len() {
            memory::require((size_of_val(&self.logits[..]) + size_of_val(logits)) as f64, "--logits")?;
            self.logits
                .try_reserve(logits.len())
                .map_err(|why| Failure::Other(format!("--logits: {why}")))?;
        }
        self.tokens.push(token);
        self.logits.extend(logits);
        Ok(())
    }

    pub fn write(self) -> Result<()> {
        let (count, entry) = (self.tokens.len(), |name: &str, dtype, shape, bytes| Entry {
            name: name.into(),
            dtype,
            shape,
            bytes,
        });
        self.output.write(vec![
            entry("tokens", Dtype::I32, vec![count], bytemuck::cast_slice(&self.tokens)),
            entry(
                "logits",
                Dtype::F32,
                vec![count, self.logits.len() / count],
                bytemuck::cast_slice(&self.logits),
            ),
        ])
    }
}
