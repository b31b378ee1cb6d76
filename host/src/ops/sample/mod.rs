//! Sampling: the public call and its checks.

mod problem;

use problem::Problem;

use crate::ops::operation::{Call, operation_methods};
use crate::runtime::memory::{Arguments, Region};
use crate::{ArgumentKind, Device, Float, Index, Result, Status, View, ViewMut};

/// Chooses a token from each row of logits: greedily, or at random with a temperature, top-k and top-p.
///
/// `logits` is `[B, V]` with a last stride of 1, and `tokens` is a contiguous `[B]`. The greedy choice is the largest
/// logit, and the lowest index among equals.
///
/// With a [temperature](Self::temperature), the filters apply in transformers' order: temperature, then top-k, then
/// top-p on what top-k kept. Equal logits are kept or dropped together. The draw is a function of the row's logits,
/// the options, the [seed](Self::seed), the row's index and its [counter](Self::counters), and of nothing else.
///
/// A NaN counts as -inf, and a logit of -inf is never chosen, so either masks a token. A row that holds nothing else
/// gives token 0. Logits of +inf share all the probability equally. A [status](Self::status) word tells of such rows.
///
/// ```
/// use ferrofuse::{Buffer, Device, Sample, SimulatorOptions};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let logits = Buffer::from_slice(&stream, &[0.5f32, 3.0, -1.0, 2.5], &[1, 4])?;
/// let mut token = Buffer::<u32>::zeros(&stream, &[1])?;
///
/// Sample::new(&logits, &mut token).run(&stream)?;
/// assert_eq!(token.to_vec(&stream)?, [1]);
///
/// Sample::new(&logits, &mut token).temperature(0.8).top_k(2).seed(7).run(&stream)?;
/// assert!(matches!(token.to_vec(&stream)?[0], 1 | 3));
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Sample<'a> {
    logits: Region<'a>,
    tokens: Region<'a>,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    seed: u64,
    counters: Option<Region<'a>>,
    status: Option<Region<'a>>,
}

impl<'a> Sample<'a> {
    /// Describes a greedy call. It needs a workspace of at most 8 KiB for each row.
    pub fn new<T: Float, I: Index>(
        logits: impl Into<View<'a, T>>,
        tokens: impl Into<ViewMut<'a, I>>,
    ) -> Self {
        let (logits, tokens) = (logits.into().region, tokens.into().region);
        Self { logits, tokens, temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0, counters: None, status: None }
    }

    /// Draws from `softmax(logits / temperature)`. The default, 0, is greedy whatever the other options are.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.temperature = temperature;
        self
    }

    /// Keeps a token only if fewer than `k` logits are above its own. The default, 0, keeps all.
    pub fn top_k(mut self, k: usize) -> Self {
        self.top_k = k;
        self
    }

    /// Keeps a token only if the logits above its own hold less than `p` of the probability, where `p` is from 0 to 1.
    /// The largest logit is always kept. The default, 1, keeps all.
    pub fn top_p(mut self, p: f32) -> Self {
        self.top_p = p;
        self
    }

    /// Sets the key of the random generator, which is 0 by default.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Gives each row's counter for the random generator, as a contiguous `[B]` on the device. Any value is valid,
    /// and the default is 0.
    ///
    /// A replayed graph keeps its seed, so it needs counters that change, such as the sequences' positions.
    pub fn counters<I: Index>(mut self, counters: impl Into<View<'a, I>>) -> Self {
        self.counters = Some(counters.into().region);
        self
    }

    /// Reports [`Fault::Logits`](crate::Fault::Logits) in `status` if a row holds NaN or +inf, or has no finite logit.
    /// The tokens are the same with it as without. A -inf beside a finite logit is a mask, and no fault.
    pub fn status(mut self, status: &'a Status) -> Self {
        self.status = Some(status.region());
        self
    }

    /// Loads the kernels, so that no later call waits for the driver's compiler.
    pub fn warm_up(device: &Device) -> Result<()> {
        device.load_all(&Problem::kernels(&device.facts).map(|kernel| kernel.untyped()))
    }
}

operation_methods!(Sample);

impl Call for Sample<'_> {
    type Problem = Problem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all = Arguments::of(&[self.logits.input("logits"), self.tokens.output("tokens")]);
        all.add(&[self.counters.as_ref().map(|counters| counters.input("counters"))]);
        all.add(&[self.status.as_ref().map(|status| status.input("status"))]);
        all
    }

    fn check(&self) -> Result<Option<Problem>> {
        let Self { temperature, top_k, top_p, seed, .. } = *self;
        let logits = self.logits.input("logits");
        let &[batch, vocabulary @ (1..)] = logits.shape() else {
            return Err(logits.bad_shape("it must be [B, V], with V at least 1"));
        };
        if !(temperature.is_finite() && temperature >= 0.0) {
            let rule = "it must be finite and not negative";
            return Err(ArgumentKind::Value.error("temperature", format!("is {temperature}"), rule));
        }
        if !(0.0..=1.0).contains(&top_p) {
            return Err(ArgumentKind::Value.error("top_p", format!("is {top_p}"), "it must be from 0 to 1"));
        }
        let (rows, extent) = logits.matrices()?;
        let counters = self.counters.as_ref().map(|counters| counters.input("counters"));
        let problem = Problem {
            dtype: logits.dtype,
            logits: rows,
            batch: extent.rows,
            vocabulary: extent.columns,
            tokens: self.tokens.output("tokens").vector(batch, "a token for each row")?,
            temperature: (temperature > 0.0).then_some(temperature),
            top_k: (1..vocabulary).contains(&top_k).then_some(top_k as u32),
            top_p: (top_p < 1.0).then_some(top_p),
            seed,
            counters: counters.map(|it| it.vector(batch, "a counter for each row")).transpose()?,
            status: self.status.map(|status| status.address),
        };
        Ok((batch > 0).then_some(problem))
    }
}
