//! The one description of each operation: its flags, its call to the library, and its reference.
//!
//! A job is a struct of flags. `run` has clap fill it with tensors from files, and `check` fills it with tensors that
//! it makes up. To add an option, add a field, and use it in that job's `call` and `reference`. Reading, type checks,
//! the memory check and the protection of input files all follow from the tensors that `call` asks its [`Target`] for.

mod attention;
mod gemm;
mod input;
mod target;
mod tensor;
mod verify;

pub use attention::Attention;
use ferrofuse::Plan;
use ferrofuse::reference::{Expected, Pick};
pub use gemm::{ActivationName, DualGemm, Encoding, FloatName, Gemm, Linear, Operand, Quantized};
pub use input::Input;
use safetensors::Dtype;
pub use target::{Target, Use};
pub use tensor::{Elements, Half, HalfName, Tensor, swap_heads};
pub use verify::{Verdict, reference, reference_bytes, verify};

use crate::failure::Result;

/// One of a job's results.
pub struct Product {
    pub name: &'static str,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Whether the file gets it with its heads and tokens swapped.
    pub heads_first: bool,
}

impl Product {
    fn new(name: &'static str, dtype: Dtype, shape: Vec<usize>) -> Self {
        Self { name, dtype, shape, heads_first: false }
    }

    pub fn bytes(&self) -> f64 {
        self.shape.iter().map(|&size| size as f64).product::<f64>() * self.dtype.bitsize() as f64 / 8.0
    }
}

/// Evaluates some rows of each result, at some columns or heads.
type Reference<'a> = Box<dyn Fn(Pick<'_>, Pick<'_>) -> Result<Vec<Expected>> + 'a>;

pub trait Job {
    /// Decides, from the files' headers, what the flags leave open: the 16-bit type, and each operand's format.
    /// It comes before every other method.
    fn settle(&mut self, dtype: Option<HalfName>) -> Result<()>;

    /// The results. `call` and `reference` give them in this order.
    fn products(&self) -> Vec<Product>;

    /// The plan and the results, which are empty if the target only plans.
    fn call(&self, target: &Target<'_>) -> Result<(Plan, Vec<Elements>)>;

    /// Tells the user how the shapes were understood, and warns of what is valid but probably a mistake.
    fn announce(&self);

    /// Refuses bad elements, once the inputs have been read. A kernel can only tell that some length, offset or page
    /// id is bad, so this asks the reference which.
    fn check_values(&self, on_cpu: bool) -> Result<()>;

    /// The rows that the reference picks from.
    fn rows(&self) -> usize;

    /// About how many operations it takes in tiles of this size, for estimates of time.
    fn flops(&self, tile: [usize; 2]) -> f64;

    /// About how much memory the reference needs, besides that for the elements that it evaluates.
    fn reference_bytes(&self) -> f64;

    fn reference(&self) -> Result<Reference<'_>>;
}

/// Applies a builder's method if its argument is there.
fn with<B, A>(builder: B, argument: Option<A>, method: impl FnOnce(B, A) -> B) -> B {
    match argument {
        Some(argument) => method(builder, argument),
        None => builder,
    }
}

/// The distances between neighbouring offsets.
fn steps(offsets: &Input) -> impl Iterator<Item = usize> {
    offsets.elements::<i32>().windows(2).map(|pair| pair[1].abs_diff(pair[0]) as usize)
}

fn padded(size: usize, tile: usize) -> f64 {
    size.next_multiple_of(tile.max(1)) as f64
}

/// Parses an f32, and refuses a number that would become zero. The library refuses those that become infinite.
fn parse_number(text: &str) -> std::result::Result<f32, String> {
    let number: f32 = text.parse().map_err(|why| format!("{why}"))?;
    if number == 0.0 && text.parse().is_ok_and(|exact: f64| exact != 0.0) {
        return Err("it is too small for f32, which would hold 0".to_owned());
    }
    Ok(number)
}
