//! Recognising a weight's format from its type and its companions' names, as checkpoints are published.

use std::fmt;

use safetensors::Dtype;

use super::Stored;
use crate::error::{Result, refuse};
use crate::json::Object;

/// The side of the square that shares a scale in block-scaled FP8.
pub const FP8_BLOCK: usize = 128;

/// A matrix, or a stack of them, with the tensors that say what its values mean. Their types and shapes agree.
#[derive(Clone, Debug)]
pub struct Weight {
    pub values: Stored,
    /// `[.., N, K]`, counted in elements, however they are packed.
    pub shape: Vec<usize>,
    pub format: WeightFormat,
    /// Companions that were checked and hold nothing more: `weight_shape`, and a group index that is in order.
    pub checked: Vec<Stored>,
}

#[derive(Clone, Debug)]
pub enum WeightFormat {
    /// No format claims the tensor. Its type has not been checked.
    Dense,
    Fp8 {
        scales: Stored,
        scaling: Fp8Scaling,
    },
    Nvfp4 {
        scales: Stored,
        global: Option<GlobalScale>,
    },
    Mxfp4 {
        scales: Stored,
    },
    /// `group` is how many elements along K share a scale.
    Int4 {
        packing: Int4Packing,
        scales: Stored,
        zeros: Option<Stored>,
        group: usize,
    },
}

/// Which FP8 codes share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fp8Scaling {
    /// A whole matrix, or all of a stack.
    Tensor,
    Row,
    /// 128 rows by 128 columns.
    Block,
    /// 128 columns of one row.
    RowBlock,
}

/// NVFP4's global scale: one number, or one for each matrix.
#[derive(Clone, Debug)]
pub struct GlobalScale {
    pub stored: Stored,
    pub divides: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Int4Packing {
    CompressedTensors,
    Awq,
    Gptq,
}

impl Weight {
    /// `values` is `X.weight`, `X.weight_packed`, `X.qweight`, `X_blocks` or the like, and `find` gives another
    /// tensor of its checkpoint by name. Companions that no format reads are left for the caller to judge.
    pub fn recognise(values: Stored, find: impl Fn(&str) -> Result<Option<Stored>>) -> Result<Self> {
        let name = values.name.clone();
        let mut search = Search { values: &values, find: &find, checked: Vec::new() };
        let (shape, format) = match values.dtype {
            Dtype::F8_E4M3 => search.fp8()?,
            Dtype::U8 => match name.strip_suffix("blocks") {
                Some(stem) if find(&format!("{name}_scale"))?.is_none() => search.mxfp4(stem)?,
                _ => search.nvfp4(name.strip_suffix("_packed").unwrap_or(&name))?,
            },
            Dtype::I32 => match (name.strip_suffix("_packed"), name.strip_suffix("qweight")) {
                (Some(stem), _) => search.compressed_int4(stem)?,
                (_, Some(module)) => search.awq_or_gptq(module)?,
                _ => (values.shape.clone(), WeightFormat::Dense),
            },
            _ => (values.shape.clone(), WeightFormat::Dense),
        };
        let checked = search.checked;
        Ok(Self { values, shape, format, checked })
    }

    /// The tensors that the product depends on: the values, the scales, and any zero points or global scale.
    pub fn operands(&self) -> impl Iterator<Item = &Stored> {
        let companions = match &self.format {
            WeightFormat::Dense => [None, None],
            WeightFormat::Fp8 { scales, .. } | WeightFormat::Mxfp4 { scales } => [Some(scales), None],
            WeightFormat::Nvfp4 { scales, global } => [Some(scales), global.as_ref().map(|it| &it.stored)],
            WeightFormat::Int4 { scales, zeros, .. } => [Some(scales), zeros.as_ref()],
        };
        std::iter::once(&self.values).chain(companions.into_iter().flatten())
    }

    /// Every tensor that belongs to the weight.
    pub fn tensors(&self) -> impl Iterator<Item = &Stored> {
        self.operands().chain(&self.checked)
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense => f.write_str("unquantised"),
            Self::Fp8 { .. } => f.write_str("FP8"),
            Self::Nvfp4 { .. } => f.write_str("NVFP4"),
            Self::Mxfp4 { .. } => f.write_str("MXFP4"),
            Self::Int4 { packing, .. } => write!(f, "INT4 ({packing})"),
        }
    }
}

impl fmt::Display for Int4Packing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CompressedTensors => "compressed-tensors",
            Self::Awq => "AWQ",
            Self::Gptq => "GPTQ",
        })
    }
}

const FLOATS: &[Dtype] = &[Dtype::F32, Dtype::BF16, Dtype::F16];
const E8M0_TYPES: &[Dtype] = &[Dtype::U8, Dtype::F8_E8M0];

/// The search for the companions of `values`. Each format's method gives the weight's shape and format.
struct Search<'a> {
    values: &'a Stored,
    find: &'a dyn Fn(&str) -> Result<Option<Stored>>,
    checked: Vec<Stored>,
}

type Recognised = Result<(Vec<usize>, WeightFormat)>;

impl Search<'_> {
    fn fp8(&self) -> Recognised {
        let (values, name) = (self.values, &self.values.name);
        let (stack, n, k) = matrices(values)?;
        let scales = match self.either(&format!("{name}_scale"), &format!("{name}_scale_inv"))? {
            Some((scales, _)) => scales,
            None => refuse!(
                "{values} is FP8, but neither `{name}_scale` nor `{name}_scale_inv` is in the same checkpoint"
            ),
        };
        self.expect_type(&scales, FLOATS)?;
        let (row_blocks, k_blocks) = (n.div_ceil(FP8_BLOCK), k.div_ceil(FP8_BLOCK));
        let scaling = match scales.shape.strip_prefix(stack) {
            _ if len(&scales) == 1 => Fp8Scaling::Tensor,
            Some(rest) if rest.iter().all(|&size| size == 1) => Fp8Scaling::Tensor,
            Some(rest) if rest == [n] || rest == [n, 1] => Fp8Scaling::Row,
            // The second shape is ModelOpt's.
            Some(rest) if rest == [row_blocks, k_blocks] || rest == [row_blocks, 1, k_blocks, 1] => {
                Fp8Scaling::Block
            }
            Some(rest) if rest == [n, k_blocks] => Fp8Scaling::RowBlock,
            _ => refuse!(
                "the scales {scales} of {values} must be one number, one for each of the {n} rows, \
                 [{row_blocks}, {k_blocks}] for weights in blocks of 128 by 128, or [{n}, {k_blocks}] for \
                 activations in groups of 128; other blocks are not supported"
            ),
        };
        Ok((values.shape.clone(), WeightFormat::Fp8 { scales, scaling }))
    }

    fn nvfp4(&self, stem: &str) -> Recognised {
        let values = self.values;
        let (stack, n, bytes) = matrices(values)?;
        let scales = self.require("NVFP4, as it is U8", &format!("{stem}_scale"))?;
        let k = 2 * bytes;
        // compressed-tensors stores MXFP4 under NVFP4's names. The size of a scale group tells them apart.
        let has_groups_of_32 = k.is_multiple_of(32) && scales.shape == [stack, &[n, k / 32]].concat();
        if has_groups_of_32 && E8M0_TYPES.contains(&scales.dtype) {
            return Ok(([stack, &[n, k]].concat(), WeightFormat::Mxfp4 { scales }));
        }
        self.expect_type(&scales, &[Dtype::F8_E4M3, Dtype::U8])?;
        if !k.is_multiple_of(16) {
            refuse!("{values} is NVFP4 with K = {k}, two to a byte, but K must be a multiple of 16");
        }
        self.expect_shape(&scales, &[stack, &[n, k / 16]].concat())?;
        let global = self.either(&format!("{stem}_scale_2"), &format!("{stem}_global_scale"))?;
        let global = global.map(|(stored, divides)| GlobalScale { stored, divides });
        if let Some(GlobalScale { stored, .. }) = &global {
            self.expect_type(stored, FLOATS)?;
            if len(stored) != 1 && len(stored) != stack.iter().product::<usize>() {
                refuse!("the global scale {stored} of {values} must be one number, or one for each matrix");
            }
        }
        Ok(([stack, &[n, k]].concat(), WeightFormat::Nvfp4 { scales, global }))
    }

    fn mxfp4(&self, stem: &str) -> Recognised {
        let values = self.values;
        let [stack @ .., n, groups, 16] = &values.shape[..] else {
            refuse!("{values} is MXFP4, so it must have the shape [.., N, K/32, 16]")
        };
        let scales = self.require("MXFP4", &format!("{stem}scales"))?;
        self.expect_type(&scales, E8M0_TYPES)?;
        self.expect_shape(&scales, &[stack, &[*n, *groups]].concat())?;
        Ok(([stack, &[*n, 32 * groups]].concat(), WeightFormat::Mxfp4 { scales }))
    }

    fn compressed_int4(&mut self, stem: &str) -> Recognised {
        let values = self.values;
        let (stack, n, words) = matrices(values)?;
        let k = 8 * words;
        if let Some(shape) = (self.find)(&format!("{stem}_shape"))? {
            let sizes = if len(&shape) <= 8 { shape.indices()? } else { Vec::new() };
            if !matches!(sizes[..], [.., rows, columns] if [rows, columns].map(|it| it as usize) == [n, k]) {
                refuse!(
                    "{shape} holds {sizes:?}, but at 4 bits {values} is [{n}, {k}]; other widths, and a K that is \
                     no multiple of 8, are not supported"
                );
            }
            self.checked.push(shape);
        }
        let scales = self.require("INT4", &format!("{stem}_scale"))?;
        let groups = scales.shape.last().copied().unwrap_or(0);
        self.expect_shape(&scales, &[stack, &[n, groups]].concat())?;
        let group = self.group(&scales, k, groups, &format!("{stem}_g_idx"))?;
        let zeros = (self.find)(&format!("{stem}_zero_point"))?;
        if let Some(zeros) = &zeros {
            self.expect_type(zeros, &[Dtype::I32])?;
            self.expect_shape(zeros, &[stack, &[n.div_ceil(8), groups]].concat())?;
        }
        let packing = Int4Packing::CompressedTensors;
        Ok(([stack, &[n, k]].concat(), WeightFormat::Int4 { packing, scales, zeros, group }))
    }

    fn awq_or_gptq(&mut self, module: &str) -> Recognised {
        let values = self.values;
        let (stack, rows, columns) = matrices(values)?;
        let scales = self.require("INT4", &format!("{module}scales"))?;
        let zeros = self.require("INT4", &format!("{module}qzeros"))?;
        let (_, groups, n) = matrices(&scales)?;
        let (packing, k) = match columns {
            _ if columns == n => (Int4Packing::Gptq, 8 * rows),
            _ if 8 * columns == n => (Int4Packing::Awq, rows),
            _ => refuse!(
                "{values} and its scales {scales} fit neither GPTQ nor AWQ's `gemm` packing at 4 bits"
            ),
        };
        self.expect_shape(&scales, &[stack, &[groups, n]].concat())?;
        self.expect_type(&zeros, &[Dtype::I32])?;
        if zeros.shape != [stack, &[groups, n.div_ceil(8)]].concat() {
            refuse!(
                "{zeros} does not hold 4 bits for each of the scales {scales}; other widths are not supported"
            );
        }
        let group = self.group(&scales, k, groups, &format!("{module}g_idx"))?;
        if packing == Int4Packing::Gptq {
            self.refuse_gptq_v2()?;
        }
        Ok(([stack, &[n, k]].concat(), WeightFormat::Int4 { packing, scales, zeros: Some(zeros), group }))
    }

    /// The size of INT4's scale groups, of which a row has `groups`. They must follow each other along K.
    fn group(&mut self, scales: &Stored, k: usize, groups: usize, index: &str) -> Result<usize> {
        let values = self.values;
        self.expect_type(scales, FLOATS)?;
        let fitting = [128, 64, 32].into_iter().find(|&size| size * groups == k);
        let Some(group) = (groups == 1).then_some(k).or(fitting) else {
            refuse!(
                "{values} has K = {k} and {groups} scales for each row; only groups of 32, 64, 128 or K are supported"
            )
        };
        if let Some(index) = (self.find)(index)? {
            // One index may serve a whole stack.
            if index.shape != [k] {
                self.expect_shape(&index, &[matrices(values)?.0, &[k]].concat())?;
            }
            let in_order = |(at, of): (usize, &i32)| usize::try_from(*of) == Ok(at % k.max(1) / group.max(1));
            if !index.indices()?.iter().enumerate().all(in_order) {
                refuse!(
                    "the group index {index} is not in order; activation reordering (`desc_act`) is not supported"
                );
            }
            self.checked.push(index);
        }
        Ok(group)
    }

    /// The second version of GPTQ's format stores each zero point one higher, and only a config says so.
    fn refuse_gptq_v2(&self) -> Result<()> {
        for file in ["config.json", "quantize_config.json"] {
            let Ok(json) = Object::read(&self.values.path.with_file_name(file)) else { continue };
            let json = json.object("quantization_config").ok().flatten().unwrap_or(json);
            let is_v2 = |key: &&str| json.get(key).is_some_and(|value| value == "gptq_v2");
            if let Some(key) = ["checkpoint_format", "format"].into_iter().find(is_v2) {
                return Err(json.fault(key, "gptq_v2 is not supported"));
            }
        }
        Ok(())
    }

    fn require(&self, format: &str, name: &str) -> Result<Stored> {
        match (self.find)(name)? {
            Some(stored) => Ok(stored),
            None => refuse!("{} is {format}, but `{name}` is not in the same checkpoint", self.values),
        }
    }

    /// The tensor that has one of two names, and whether it has the second.
    fn either(&self, first: &str, second: &str) -> Result<Option<(Stored, bool)>> {
        match ((self.find)(first)?, (self.find)(second)?) {
            (Some(one), Some(other)) => {
                refuse!("{} has both {one} and {other}; it may have one", self.values)
            }
            (one, other) => Ok(one.map(|it| (it, false)).or(other.map(|it| (it, true)))),
        }
    }

    fn expect_type(&self, companion: &Stored, types: &[Dtype]) -> Result<()> {
        if !types.contains(&companion.dtype) {
            let types = Vec::from_iter(types.iter().map(Dtype::to_string)).join(" or ");
            refuse!("{companion}, which belongs to {}, must be {types}", self.values);
        }
        Ok(())
    }

    fn expect_shape(&self, companion: &Stored, shape: &[usize]) -> Result<()> {
        if companion.shape != shape {
            refuse!("{companion}, which belongs to {}, must have the shape {shape:?}", self.values);
        }
        Ok(())
    }
}

/// A tensor's leading sizes, its rows and its columns.
fn matrices(stored: &Stored) -> Result<(&[usize], usize, usize)> {
    match &stored.shape[..] {
        [stack @ .., rows, columns] => Ok((stack, *rows, *columns)),
        _ => refuse!("{stored} must have at least two dimensions"),
    }
}

fn len(stored: &Stored) -> usize {
    stored.shape.iter().product()
}
