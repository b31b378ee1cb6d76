//! The frequencies of the rotary embedding, with linear, llama3 or YaRN scaling.

use std::f64::consts::TAU;

use serde_json::Value;

use super::Family;
use crate::error::Result;
use crate::json::Object;

/// The keys that some supported kind of scaling reads. `finetuned` is only a remark.
const KEYS: &[&str] = &[
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "finetuned",
];

#[derive(Clone, Debug)]
pub(crate) struct Rope {
    /// Radians for each position, for each pair of a head's values.
    frequencies: Vec<f64>,
    /// Multiplies both the cosines and the sines.
    attention_factor: f64,
    /// The context that YaRN gives, which configs often leave out of `max_position_embeddings`. Otherwise 0.
    pub(super) extended_context: usize,
}

impl Rope {
    /// The embedding of all layers, or in Gemma that of full attention and then that of sliding attention.
    pub(super) fn read_all(
        config: &Object,
        family: Family,
        head_dim: usize,
        positions: usize,
    ) -> Result<Vec<Self>> {
        let older = config.object("rope_scaling")?.filter(|scaling| scaling.keys().next().is_some());
        let newer = config.object("rope_parameters")?.unwrap_or_default();
        let read = |json: Object, theta| Self::read(config, &json, theta, head_dim, positions);
        if family != Family::Gemma3 {
            return Ok(vec![read(older.unwrap_or(newer), "rope_theta")?]);
        }
        let [full, sliding] = ["full_attention", "sliding_attention"];
        if let Some(key) = newer.keys().find(|key| ![full, sliding].contains(key)) {
            return Err(newer.fault(key, format!("Gemma 3 has only `{full}` and `{sliding}` here")));
        }
        let full = match older {
            Some(older) => older.or(newer.get(full).unwrap_or(&Value::Null)),
            None => newer.object(full)?.unwrap_or_default(),
        };
        let sliding = newer.object(sliding)?.unwrap_or_default();
        Ok(vec![read(full, "rope_theta")?, read(sliding, "rope_local_base_freq")?])
    }

    /// `json` holds the scaling. If it has no base, that is the value of `theta_key` in `config`.
    fn read(
        config: &Object,
        json: &Object,
        theta_key: &str,
        head_dim: usize,
        positions: usize,
    ) -> Result<Self> {
        let type_key = if json.get("rope_type").is_some() { "rope_type" } else { "type" };
        let kind = json.text(type_key)?.unwrap_or("default");
        if !["default", "linear", "llama3", "yarn"].contains(&kind) {
            return Err(json.fault(type_key, "only default, linear, llama3 and yarn are supported"));
        }
        if json.text("type")?.is_some_and(|older| older != kind) {
            return Err(json.fault("type", format!("it must agree with `rope_type`, which is {kind}")));
        }
        if json.get(type_key).is_none() && json.positive("factor")?.is_some_and(|factor| factor != 1.0) {
            return Err(json.fault("rope_type", "a `factor` needs a kind of scaling"));
        }
        if let Some(key) = json.keys().find(|key| !KEYS.contains(key)) {
            return Err(json.fault(key, "that key is not supported"));
        }
        if json.positive("partial_rotary_factor")?.is_some_and(|factor| factor != 1.0) {
            return Err(json.fault("partial_rotary_factor", "partial rotary embeddings are not supported"));
        }

        let theta = json.positive("rope_theta")?.or(config.positive(theta_key)?).unwrap_or(10_000.0);
        let frequencies = (0..head_dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / head_dim as f64));
        let mut rope =
            Self { frequencies: frequencies.collect(), attention_factor: 1.0, extended_context: 0 };
        let key = "original_max_position_embeddings";
        let original = config.positive(key)?.or(json.positive(key)?).unwrap_or(positions as f64);
        match kind {
            "linear" => rope.interpolate(json.required("factor", Object::positive)?, |_, _| 1.0),
            "llama3" => rope.llama3(json, original)?,
            "yarn" => {
                let factor = json.positive("factor")?.unwrap_or(positions as f64 / original);
                rope.yarn(json, factor, theta, original)?;
            }
            _ => {}
        }
        Ok(rope)
    }

    /// Divides each frequency by `factor`, to the extent from 0 to 1 that `extent(pair, frequency)` gives.
    fn interpolate(&mut self, factor: f64, extent: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let extent = extent(pair as f64, *frequency).clamp(0.0, 1.0);
            *frequency *= 1.0 - extent + extent / factor;
        }
    }

    /// Slows the pairs that rotate fewer than `low` times in the original context, and keeps those above `high`.
    fn llama3(&mut self, json: &Object, original: f64) -> Result<()> {
        let number = |key| json.required(key, Object::positive);
        let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
        if high <= low {
            return Err(json.fault("high_freq_factor", "it must be above `low_freq_factor`"));
        }
        self.interpolate(number("factor")?, |_, frequency| {
            (high - frequency * original / TAU) / (high - low)
        });
        Ok(())
    }

    /// As [`llama3`](Self::llama3), but the ramp is linear in the pair's number, and the scores are sharpened.
    fn yarn(&mut self, json: &Object, factor: f64, theta: f64, original: f64) -> Result<()> {
        let pairs = self.frequencies.len() as f64;
        let pair_with = |rotations: f64| pairs * (original / (rotations * TAU)).ln() / theta.ln();
        let mut low = pair_with(json.positive("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with(json.positive("beta_slow")?.unwrap_or(1.0));
        if json.flag("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
        let ramp = if low == high { 0.001 } else { high - low };
        self.interpolate(factor, |pair, _| (pair - low) / ramp);

        let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.ln().max(0.0);
        let weight = |key| json.typed(key, "a number", |value| value.as_f64());
        self.attention_factor =
            match (json.positive("attention_factor")?, weight("mscale")?, weight("mscale_all_dim")?) {
                (Some(given), ..) => given,
                (_, Some(above), Some(below)) if above != 0.0 && below != 0.0 => {
                    magnitude(above) / magnitude(below)
                }
                _ => magnitude(1.0),
            };
        self.extended_context = (factor * original) as usize;
        Ok(())
    }

    /// The cosines and then the sines, `[2, positions, head_dim / 2]`.
    pub fn table(&self, positions: usize) -> Vec<f32> {
        let angles =
            (0..positions).flat_map(|position| self.frequencies.iter().map(move |it| it * position as f64));
        let values = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
        values.map(|value| (value * self.attention_factor) as f32).collect()
    }
}
