//! What `ferrofuse quantize` needs to know of a checkpoint. This is not a stable interface.

use std::collections::BTreeMap;

use super::Layout;
use super::catalogue::Catalogue;
use crate::checkpoint::Stored;
use crate::config::{Format, Quantization};
use crate::error::{Result, refuse};
use crate::source::Source;

/// The tensors of an unquantised checkpoint that the decoder can run.
pub struct Inventory {
    /// All of them, by name.
    pub tensors: BTreeMap<String, Stored>,
    /// The names of those that published checkpoints quantise, and whether each is stored as `[experts, K, N]`.
    pub projections: BTreeMap<String, bool>,
}

impl Inventory {
    /// Downloads the weights if need be, and reports the bytes done and in all.
    pub fn new(source: &Source, mut progress: impl FnMut(u64, u64)) -> Result<Self> {
        if source.config().quantization.is_some() {
            refuse!("the model is quantised already; start from its 16-bit checkpoint");
        }
        let tensors = source.archive(&mut progress)?.tensors()?;
        let (catalogue, _) = Catalogue::new(source.config(), &tensors)?;
        let mut config = catalogue.config.clone();
        config.quantization = Some(Quantization { formats: vec![Format::Nvfp4], ..Quantization::default() });
        let layout = Layout::new(&config, None);
        let entries =
            layout.quantized.iter().flat_map(|stack| stack.names()).map(|name| catalogue.entry(name));
        let projections = entries.map(|entry| (entry.weight.values.name.clone(), entry.transposed)).collect();
        Ok(Self { tensors, projections })
    }
}
