//! 4-bit weights that own their memory, in a layout that every kernel can read as it is.

use ferrofuse_gpu::abi::repack::Packing;

use super::repack::{self, Source};
use super::{Checked, Names, names};
use crate::ops::nvfp4::GlobalScale;
use crate::ops::operation::{self, Call};
use crate::runtime::memory::{Argument, Arguments, Layout, Region};
use crate::{ArgumentKind, Buffer, DType, Device, Operand, Result, Scalar, Stream, View};

const WEIGHTS: &Names = names!("weights");

/// A copy of [`Nvfp4`](crate::Nvfp4), [`Mxfp4`](crate::Mxfp4) or [`Int4`](crate::Int4) weights, in a layout that every
/// kernel can read as it is. Make it once, when a model is loaded. It saves time for AWQ, GPTQ and zero points, and when
/// decoding with a K that is no multiple of 256.
///
/// `&repacked` goes wherever the weights did, and has the same values. It owns all that it needs, global scales
/// included, so the original can be dropped or overwritten. Its layout is private, and may change between releases.
///
/// ```
/// use ferrofuse::{Buffer, DType, Device, Mxfp4, Repacked, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let blocks = Buffer::from_slice(&stream, &[0x22; 32 * 32], &[32, 2, 16])?;
/// let scales = Buffer::from_slice(&stream, &[125; 32 * 2], &[32, 2])?;
/// let weights = Repacked::new(&stream, Mxfp4::new(&blocks, &scales))?;
/// drop((blocks, scales));
/// assert_eq!((weights.dtype(), weights.shape()), (DType::Mxfp4, &[32, 64][..]));
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Repacked {
    /// The values, and then the scales. A placeholder has none.
    memory: Option<Buffer<u8>>,
    len: usize,
    /// Where they lie in it.
    checked: Checked,
    /// The contiguous layout of `[.., N, K]`.
    shape: Layout,
    /// NVFP4's global scale: a number, or a copy of those on the device.
    number: f32,
    global_scales: Option<Buffer<f32>>,
    divide: bool,
}

impl Repacked {
    /// Allocates the copy, and queues writing it. The weights are `[N, K]`, or `[G, N, K]` for a batched or grouped
    /// call.
    ///
    /// # Errors
    /// If the weights do not have 4 bits, are already repacked, or break a rule of their format, and
    /// [`OutOfMemory`](crate::Error::OutOfMemory).
    pub fn new<'w>(stream: &Stream, weights: impl Into<Operand<'w>>) -> Result<Self> {
        let (weights, device) = (weights.into(), stream.device());
        let (source, described) = Self::describe(&weights)?;
        let mut inputs = Arguments::default();
        inputs.add(&weights.arguments(WEIGHTS));
        inputs.check(device)?;

        let mut memory = Buffer::uninit(device, &[described.len])?;
        let checked = Checked::in_place(source.result(memory.view().address()), source.extent);
        let mut global_scales = None;
        if let Some(given) = weights.global_scales_on_device() {
            global_scales
                .insert(Buffer::uninit(device, given.shape())?)
                .view_mut()
                .copy_from(stream, given)?;
        }
        operation::run(&Repack { weights, source, result: memory.view_mut().region }, stream, None)?;
        Ok(Self { memory: Some(memory), checked, global_scales, ..described })
    }

    /// What [`new`](Self::new) would give, with no memory behind it. Like a [placeholder](View::placeholder) view, it
    /// serves only to ask for a [`Plan`](crate::Plan), or for its [`bytes`](Self::bytes).
    pub fn placeholder<'w>(weights: impl Into<Operand<'w>>) -> Result<Self> {
        Ok(Self::describe(&weights.into())?.1)
    }

    /// Checks the weights, and gives their placeholder.
    fn describe(weights: &Operand<'_>) -> Result<(Source, Self)> {
        let source = check(weights)?;
        let (extent, len) = (source.extent, source.result_bytes());
        let GlobalScale { factor, divide } = weights.global_scale(WEIGHTS, extent.matrices)?;
        let sizes = [extent.matrices, extent.rows, extent.columns].map(|size| size as usize);
        let shape = Layout::contiguous(&sizes[3 - weights.rank()..])?;
        let checked = Checked::in_place(source.result(View::<u8>::placeholder(&[len])?.address()), extent);
        Ok((
            source,
            Self { memory: None, len, checked, shape, number: factor.host, global_scales: None, divide },
        ))
    }

    /// Loads the kernel that [`new`](Self::new) launches, so that it does not wait for the driver's compiler.
    pub fn warm_up(device: &Device) -> Result<()> {
        device.load_all(&[repack::Problem::kernel(&device.facts).untyped()])
    }

    /// The format of the weights: [`Nvfp4`](DType::Nvfp4), [`Mxfp4`](DType::Mxfp4) or [`Int4`](DType::Int4).
    pub fn dtype(&self) -> DType {
        self.checked.input.dtype()
    }

    /// `[N, K]` or `[G, N, K]`, in values.
    pub fn shape(&self) -> &[usize] {
        self.shape.shape()
    }

    /// The device memory that it holds.
    pub fn bytes(&self) -> usize {
        self.len + self.global_scales.as_ref().map_or(0, |scales| scales.len() * size_of::<f32>())
    }

    pub(crate) fn memory(&self) -> Option<View<'_, u8>> {
        self.memory.as_ref().map(Buffer::view)
    }

    pub(crate) fn view(&self) -> RepackedView<'_> {
        let shape = Region::placeholder(self.shape, DType::U8);
        RepackedView {
            weights: self,
            memory: self.memory().map_or(shape, |memory| memory.region),
            shape,
            global_scale: self.global_scales.as_ref().map_or(Scalar::from(self.number), Scalar::from),
        }
    }
}

/// Checks that `weights` can be repacked.
fn check(weights: &Operand<'_>) -> Result<Source> {
    let dtype = weights.dtype();
    if !matches!(dtype, DType::Nvfp4 | DType::Mxfp4 | DType::Int4) {
        let rule = "only NVFP4, MXFP4 and INT4 are repacked";
        return Err(ArgumentKind::Type.error(WEIGHTS.values, format!("is {dtype}"), rule));
    }
    let Checked { input, extent, repack } = weights.check(WEIGHTS)?;
    if !matches!(weights.rank(), 2 | 3) {
        return Err(weights.values(WEIGHTS).bad_shape("the weights must be one matrix, or a stack of them"));
    }
    if input.repacked && repack.is_none() {
        return Err(ArgumentKind::Layout.error(WEIGHTS.values, "is repacked", "that is done only once"));
    }
    Ok(repack.unwrap_or(Source { input, extent, packing: Packing::Rows, zero_points: None }))
}

/// The call that fills a [`Repacked`].
struct Repack<'a> {
    weights: Operand<'a>,
    source: Source,
    result: Region<'a>,
}

impl Call for Repack<'_> {
    type Problem = repack::Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = Arguments::of(&[self.result.output("repacked")]);
        all.add(&self.weights.arguments(WEIGHTS));
        all
    }

    fn check(&self) -> Result<Option<repack::Problem>> {
        Ok(repack::Problem::new(self.source, self.result.address))
    }
}

/// A [`Repacked`] as an operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RepackedView<'a> {
    pub weights: &'a Repacked,
    memory: Region<'a>,
    /// It has only the weights' shape, for checks and errors.
    pub shape: Region<'a>,
    pub global_scale: Scalar<'a>,
}

impl RepackedView<'_> {
    pub fn arguments(&self, names: &Names) -> [Option<Argument<'_>>; 3] {
        [Some(self.memory.input(names.values)), None, self.global_scale.argument(names.global_scale)]
    }

    pub fn checked(&self) -> Checked {
        self.weights.checked
    }

    pub fn check_global_scale(&self, names: &Names, groups: u32) -> Result<GlobalScale> {
        Ok(GlobalScale {
            factor: self.global_scale.check(names.global_scale, groups)?,
            divide: self.weights.divide,
        })
    }
}
