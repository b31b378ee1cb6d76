//! A weight's companions: the tensors beside it that say what its values mean.
//!
//! The rule is that each companion is read by the job, or known to leave its result alone, or refused by name.

use std::collections::BTreeMap;

use ferrofuse_model::checkpoint::{Int4Packing, Weight, WeightFormat};
use safetensors::Dtype;

use super::{Found, Stored};
use crate::failure::{Result, refuse};
use crate::text::say;

/// Kinds that change what a tensor's values mean, in the formats of ModelOpt, compressed-tensors, DeepSeek, AWQ, GPTQ
/// and bitsandbytes. So does every other kind that begins with `scale`.
const SIGNIFICANT: [&str; 11] = [
    "global_scale",
    "pre_quant_scale",
    "zero_point",
    "zero_points",
    "zeros",
    "qzeros",
    "g_idx",
    "absmax",
    "quant_map",
    "quant_state",
    "SCB",
];

/// Kinds that take no part in the product: they serve to quantise A or a KV cache, or belong to another step.
const HARMLESS: [&str; 14] = [
    "bias",
    "shape",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
    "k_zero_point",
    "v_zero_point",
    "e_score_correction_bias",
];

/// A companion up to this size is read to see whether it does nothing.
const LARGEST_EXAMINED: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Weights, or a quantised A. A companion that may change the result is refused.
    Weights,
    /// Activations that are not quantised. A scale beside them is usually meant for quantising them, and gets a notice.
    Activations,
    /// FP8 keys or values. Flags name their scales, so any other scale gets a notice. A zero point is refused.
    Fp8Cache,
}

impl Found {
    /// The names that the tensor's scales may be named after: its own, or as compressed-tensors has it, its own
    /// without `_packed`.
    fn stems(&self) -> [String; 3] {
        let name = &self.stored.name;
        [name, name.strip_suffix("_packed").unwrap_or(name), &name.replace("_packed", "")].map(str::to_owned)
    }

    /// The name that `_scale` is added to.
    fn stem(&self) -> String {
        let stems = self.stems();
        let has_scale = |stem: &&String| self.checkpoint.names().contains(&format!("{stem}_scale"));
        stems.iter().find(has_scale).unwrap_or(&stems[1]).clone()
    }

    /// The name that NVFP4's scales are named after. For stacked experts, ModelOpt adds `_weight` to the tensor's.
    pub fn nvfp4_stem(&self) -> String {
        let (stem, stacked) = (self.stem(), format!("{}_weight", self.stored.name));
        let has_scale = |stem: &str| self.checkpoint.names().contains(&format!("{stem}_scale"));
        if !has_scale(&stem) && has_scale(&stacked) { stacked } else { stem }
    }

    /// Whether it is named as gpt-oss names MXFP4, and has no scales that would make it NVFP4.
    pub fn is_named_as_mxfp4(&self) -> bool {
        let Stored { name, dtype, .. } = &self.stored;
        *dtype == Dtype::U8
            && name.ends_with("blocks")
            && !self.checkpoint.names().contains(&format!("{name}_scale"))
    }

    /// The FP8, MXFP4 or INT4 weight whose values this tensor holds, if it has one of those formats.
    pub fn weight(&self) -> Result<Option<Weight>> {
        match Weight::recognise(self.stored.clone(), |name| self.checkpoint.find(name)) {
            Ok(Weight { format: WeightFormat::Dense | WeightFormat::Nvfp4 { .. }, .. }) => Ok(None),
            // `run` takes more forms of NVFP4 than checkpoints have, and judges them itself.
            Err(_) if self.stored.dtype == Dtype::U8 && !self.is_named_as_mxfp4() => Ok(None),
            recognised => Ok(Some(recognised?)),
        }
    }

    /// The companion of this kind, if there is one.
    pub fn companion(&self, kind: &str) -> Result<Option<Self>> {
        let companions = self.companions(Role::Weights);
        companions.iter().find(|it| *it.1 == kind).map_or(Ok(None), |(name, _)| self.beside(name))
    }

    /// Each companion's name, and its kind: what the name adds to the tensor's, or to its module's.
    fn companions(&self, role: Role) -> BTreeMap<&str, &str> {
        let (own, stem, names) = (&self.stored.name, self.stem(), self.checkpoint.names());
        // A `weight` owns every name that begins as its own does, and every tensor of its module. Other names are
        // anyone's choice (`gate` and `gate_up` are unrelated), so only known kinds count for them.
        let stems = self.stems();
        let packed_module = own.strip_suffix("qweight").filter(|_| self.stored.dtype == Dtype::I32);
        let module = packed_module.or(stems[1].strip_suffix("weight")).filter(|_| role == Role::Weights);
        let (is_weight, mut prefixes) = (module.is_some(), Vec::new());
        for stem in stems.iter().filter(|it| **it == stem || !names.contains(*it)) {
            prefixes.extend([(format!("{stem}_"), is_weight), (format!("{stem}."), is_weight)]);
        }
        if let Some(module) = module {
            // PEFT moves the weight into `base_layer`, and puts its adapters beside that.
            for module in [module, module.trim_end_matches("base_layer.")] {
                prefixes.push((module.to_owned(), module.ends_with('.')));
            }
        }
        prefixes.extend(
            own.strip_suffix("blocks").filter(|_| self.is_named_as_mxfp4()).map(|it| (it.to_owned(), false)),
        );
        let neighbour = format!("{}pre_quant_scale", &stem[..stem.rfind('.').map_or(0, |dot| dot + 1)]);

        // One file may hold a weight twice: as it was, and packed. The scales belong to the packed one.
        let has_packed_twin = self.stored.dtype.bitsize() >= 16 && names.contains(&format!("{own}_packed"));
        let is_of_twin = |rest: &str| {
            matches!(rest, "_scale" | "_scale_2" | "_global_scale") || rest.starts_with("_packed")
        };
        let is_other_form =
            |name: &str| name == stem || (has_packed_twin && name.strip_prefix(own).is_some_and(is_of_twin));
        let mut companions = BTreeMap::new();
        for name in names.iter().filter(|name| *name != own && !is_other_form(name)) {
            let kind = prefixes.iter().find_map(|(prefix, owns_all)| {
                let rest = name.strip_prefix(prefix)?;
                // ModelOpt names the scales of stacked experts `NAME_weight_scale`.
                let kind = rest.strip_prefix("weight_").unwrap_or(rest);
                (*owns_all || is_known(kind)).then_some(kind)
            });
            let is_neighbour = role == Role::Weights && *name == neighbour;
            companions
                .extend(kind.or(is_neighbour.then_some("pre_quant_scale")).map(|kind| (&name[..], kind)));
        }
        companions
    }
}

fn is_known(kind: &str) -> bool {
    let is_scale =
        matches!(kind, "scale" | "scales") || kind.starts_with("scale_") || kind.starts_with("scales_");
    is_scale || SIGNIFICANT.contains(&kind) || HARMLESS.contains(&kind)
}

/// Whether a companion does nothing: scales of one, zero points of zero, or NVFP4's own order of scale groups.
fn is_neutral(operand: &Found, name: &str, kind: &str) -> bool {
    let test: fn(&Stored) -> bool = match kind {
        "scale" | "scale_2" | "scale_inv" | "global_scale" | "pre_quant_scale" => {
            |stored| stored.floats().is_ok_and(|scales| scales.iter().all(|&scale| scale == 1.0))
        }
        "zero_point" => |stored| stored.read::<u8>().is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0)),
        "g_idx" => {
            |stored| stored.indices().is_ok_and(|groups| (0..).zip(groups).all(|(k, it)| it == k / 16))
        }
        _ => return false,
    };
    let companion = operand.beside(name).ok().flatten();
    companion.is_some_and(|it| (1..=LARGEST_EXAMINED).contains(&it.stored.bytes) && test(&it.stored))
}

#[derive(clap::Args)]
pub struct Ignored {
    /// Go on without this tensor, which lies beside a weight and would be refused; may be repeated
    #[arg(long, value_name = "NAME")]
    ignore: Vec<String>,
}

impl Ignored {
    /// Refuses the `operands`' companions that are not among the tensors `read`, unless they are harmless.
    pub fn judge_companions<'a>(
        &self,
        operands: impl IntoIterator<Item = (&'a Found, Role)>,
        read: &[&Found],
    ) -> Result<()> {
        if let Some(found) = read.iter().find(|found| self.ignore.contains(&found.stored.name)) {
            refuse!("--ignore names {}, which is part of the operation and cannot be left out", found.stored);
        }
        for (operand, role) in operands {
            // Those that cannot be recognised are refused where they are read.
            let weight = operand.weight().ok().flatten();
            let is_settled = |name: &str| {
                let is_read =
                    |it: &&Found| it.stored.name == name && operand.checkpoint.holds(&it.stored.path);
                self.ignore.iter().any(|ignored| ignored == name)
                    || read.iter().any(is_read)
                    || weight.iter().flat_map(|it| &it.checked).any(|it| it.name == name)
            };
            let (mut harmless, mut refused) = (Vec::new(), Vec::new());
            for (name, kind) in operand.companions(role).into_iter().filter(|(name, _)| !is_settled(name)) {
                let may_matter = match role {
                    Role::Weights => !HARMLESS.contains(&kind),
                    Role::Activations => false,
                    Role::Fp8Cache => SIGNIFICANT.contains(&kind),
                };
                let is_harmless = !may_matter || is_neutral(operand, name, kind);
                if is_harmless { &mut harmless } else { &mut refused }.push(name);
            }
            let stored = &operand.stored;
            if !refused.is_empty() {
                refuse!(
                    "{stored} comes with {}, which this command does not apply, so its result could be wrong; \
                     to go on without a tensor, give --ignore NAME",
                    listed(&refused)
                );
            }
            if !harmless.is_empty() {
                say!("note: {stored} is used without {}", listed(&harmless));
            }
            if role == Role::Weights {
                self.judge_absences(operand, weight.as_ref())?;
            }
        }
        Ok(())
    }

    /// NVFP4's global scale is optional, so one that lies in a file that cannot be read would pass for 1. INT4's zero
    /// points and group index are optional too.
    fn judge_absences(&self, operand: &Found, weight: Option<&Weight>) -> Result<()> {
        let (stored, stem, names) = (&operand.stored, operand.nvfp4_stem(), operand.checkpoint.names());
        let globals @ [factor, divisor] = &["_scale_2", "_global_scale"].map(|suffix| stem.clone() + suffix);
        let is_accounted_for = |name: &String| names.contains(name) || self.ignore.contains(name);
        let lacks_global =
            stored.dtype == Dtype::U8 && weight.is_none() && !globals.iter().any(is_accounted_for);
        let optional = match weight.map(|weight| &weight.format) {
            Some(WeightFormat::Int4 { packing: Int4Packing::CompressedTensors, .. }) => {
                vec![format!("{stem}_zero_point"), format!("{stem}_g_idx")]
            }
            Some(WeightFormat::Int4 { packing: Int4Packing::Gptq, .. }) => {
                vec![format!("{}g_idx", stem.trim_end_matches("qweight"))]
            }
            _ => Vec::new(),
        };
        if let Some((why, name)) =
            operand.checkpoint.unread().zip(optional.iter().find(|it| !is_accounted_for(it)))
        {
            refuse!(
                "{stored} may have `{name}` in another file, but {why}; if it has none, give --ignore {name}"
            );
        }
        match operand.checkpoint.unread() {
            Some(why) if lacks_global => refuse!(
                "{stored} may have a global scale `{factor}` in another file, but {why}; if it has none, give \
                 --ignore {factor}"
            ),
            Some(why) => say!("note: {stored} may have companions in other files, but {why}"),
            None if lacks_global && stem.ends_with("weight") => {
                say!("note: {stored} has neither `{factor}` nor `{divisor}`, so its global scale is 1");
            }
            None => {}
        }
        Ok(())
    }
}

fn listed(names: &[&str]) -> String {
    const SHOWN: usize = 8;
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(|name| format!("`{name}`"))).join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}
